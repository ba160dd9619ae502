"""The formats of quantized weights. docs/quantization.md describes them."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    bits: int  # in a code
    ops: tuple[str, ...]  # each is declared as "op[format]"


METHOD = "ds-accel"  # the `quant_method` of a saved model
_OPS = ("quantize", "linear", "add_linear", "linear_backward", "gated_experts")
FORMATS = {"int8": Format(8, (*_OPS, "embedding")), "int4": Format(4, _OPS)}
