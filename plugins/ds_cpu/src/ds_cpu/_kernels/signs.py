"""`compress_signs` and `average_signs`."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def compress_signs(
    native: Native, values: Tensor, error: Tensor, count: int, bits: Tensor, scale: Tensor
) -> Bound:
    return native.compress_signs(
        values=values,
        error=error,
        scales=scale,
        bits=bits,
        dtype=DTYPE_CODES[values.dtype],
        count=len(values),
        rows=1,
        row_bytes=len(bits),
        counted=count,
    )


def average_signs(native: Native, bits: Tensor, weights: Tensor, out: Tensor) -> Bound:
    return native.average_signs(
        values=out,
        error=None,
        scales=weights,
        bits=bits,
        dtype=DTYPE_CODES[out.dtype],
        count=len(out),
        rows=len(bits),
        row_bytes=bits.shape[1],
        counted=0,
    )
