"""`packbits` and `unpackbits`."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def packbits(native: Native, values: Tensor, bits: Tensor) -> Bound:
    return _bits(native, values, bits, packing=True)


def unpackbits(native: Native, bits: Tensor, values: Tensor) -> Bound:
    return _bits(native, values, bits, packing=False)


def _bits(native: Native, values: Tensor, bits: Tensor, packing: bool) -> Bound:
    dtype = DTYPE_CODES[values.dtype]
    return native.bits(values=values, bits=bits, dtype=dtype, count=values.numel(), packing=packing)
