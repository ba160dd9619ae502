"""The native `compress_signs` and `average_signs` kernels, through `ds_signs_run`."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ds_cpu import _library
from ds_cpu._native import DTYPE_CODES, run


def compress_signs(variant: str) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    kernels = _library.kernels(variant)

    def compress(values: Tensor, error: Tensor, bits: Tensor, scale: Tensor) -> None:
        sizes = DTYPE_CODES[values.dtype], len(values), 1, len(bits)
        run("ds_compress_signs", kernels, values, error, scale, bits, *sizes)

    return compress


def average_signs(variant: str) -> Callable[[Tensor, Tensor, Tensor], None]:
    kernels = _library.kernels(variant)

    def average(bits: Tensor, weights: Tensor, out: Tensor) -> None:
        sizes = DTYPE_CODES[out.dtype], len(out), *bits.shape
        run("ds_average_signs", kernels, out, None, weights, bits, *sizes)

    return average
