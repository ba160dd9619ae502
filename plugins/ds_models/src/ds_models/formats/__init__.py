"""The formats of quantized weights. docs/quantization.md describes them."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    bits: int  # in a code
    ops: tuple[str, ...]  # each is declared as "op[format]"


FORMATS = {
    "int8": Format(8, ("quantize", "linear", "gated_experts", "embedding")),
    "int4": Format(4, ("quantize", "linear", "gated_experts")),
}
