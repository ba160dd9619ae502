"""The native `packbits` and `unpackbits` kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._native import DTYPE_CODES, function


def packbits(variant: str) -> Callable[[Tensor, Tensor], None]:
    kernels = _library.kernels(variant)
    return lambda values, bits: _run(kernels, True, values, bits)


def unpackbits(variant: str) -> Callable[[Tensor, Tensor], None]:
    kernels = _library.kernels(variant)
    return lambda bits, values: _run(kernels, False, values, bits)


def _run(kernels: int, packing: bool, values: Tensor, bits: Tensor) -> None:
    data = values.data_ptr(), bits.data_ptr(), DTYPE_CODES[values.dtype], values.numel()
    function("ds_bits", 7)(kernels, int(packing), *data, torch.get_num_threads())
