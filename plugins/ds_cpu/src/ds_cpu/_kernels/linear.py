"""`linear`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._accelerator import computes_bf16
from ds_cpu._native import DTYPE_CODES, Bound, Native
from ds_cpu._structures import constant

_TOKENS = constant("DS_TOKENS_value")


def linear(native: Native, x: Tensor, weight: Tensor, out: Tensor) -> Bound:
    rows, inputs = x.shape
    # With bf16 instructions, torch's product outruns any in fp32 once it is not bound by memory.
    if rows >= 32 and x.dtype == torch.bfloat16 and _may_use_bf16_instructions(native.variant):
        return functools.partial(torch.mm, x, weight.t(), out=out)
    scratch = x.new_empty(min(_TOKENS, rows + -rows % 32) * inputs, dtype=torch.float32)
    return native.linear(
        x=x,
        weight=weight,
        out=out,
        scratch=scratch,
        dtype=DTYPE_CODES[x.dtype],
        rows=rows,
        outputs=out.shape[1],
        inputs=inputs,
    )


@functools.cache
def _may_use_bf16_instructions(variant: str) -> bool:
    return variant == _library.runnable_variants()[-1] and computes_bf16()
