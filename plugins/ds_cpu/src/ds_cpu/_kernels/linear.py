"""`linear`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._accelerator import computes_bf16
from ds_cpu._native import DTYPE_CODES, Bound, Native


def linear(native: Native, x: Tensor, weight: Tensor, out: Tensor) -> Bound:
    (rows, inputs), dtype = x.shape, DTYPE_CODES[x.dtype]
    if rows >= 32 and x.dtype == torch.bfloat16 and _torch_has_matrix_units(native.variant):
        return functools.partial(torch.mm, x, weight.t(), out=out)
    return native.linear(
        x=x,
        weight=weight,
        out=out,
        dtype=dtype,
        out_dtype=dtype,
        may_pair=multiplies_pairs(native.variant),
        rows=rows,
        outputs=out.shape[1],
        inputs=inputs,
    )


@functools.cache
def multiplies_pairs(variant: str) -> bool:
    """Whether kernels may use AVX512-BF16. What caps torch's instruction set caps this too."""
    return variant == "avx512" and _has("avx512_bf16")


@functools.cache
def _torch_has_matrix_units(variant: str) -> bool:
    """With AMX or Arm's bf16, torch's product outruns ours once it is not bound by memory."""
    return variant == _library.runnable_variants()[-1] and (_has("amx_bf16") or _has("bf16"))


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature)) and computes_bf16()
