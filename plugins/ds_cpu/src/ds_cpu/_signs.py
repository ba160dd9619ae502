"""The native `compress_signs` and `average_signs` kernels, through `ds_signs_run`."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._native import DTYPE_CODES, function

_RUN = struct.Struct("9q").pack


def compress_signs(variant: str) -> Callable[[Tensor, Tensor, int, Tensor, Tensor], None]:
    kernels, native = _library.kernels(variant), function("ds_compress_signs", 3)

    def compress(values: Tensor, error: Tensor, count: int, bits: Tensor, scale: Tensor) -> None:
        tensors = map(Tensor.data_ptr, (values, error, scale, bits))
        run = _RUN(*tensors, DTYPE_CODES[values.dtype], len(values), 1, len(bits), count)
        native(kernels, run, torch.get_num_threads())

    return compress


def average_signs(variant: str) -> Callable[[Tensor, Tensor, Tensor], None]:
    kernels, native = _library.kernels(variant), function("ds_average_signs", 3)

    def average(bits: Tensor, weights: Tensor, out: Tensor) -> None:
        tensors = out.data_ptr(), 0, weights.data_ptr(), bits.data_ptr()
        run = _RUN(*tensors, DTYPE_CODES[out.dtype], len(out), *bits.shape, 0)
        native(kernels, run, torch.get_num_threads())

    return average
