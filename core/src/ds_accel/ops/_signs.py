"""The `compress_signs` and `average_signs` ops: the two halves of a 1-bit exchange.

Their references are built on `packbits` and `unpackbits`, so a device needs no kernel for these.
Kernels get contiguous, non-empty tensors on one device. Requests give the floats' dtype.

- `compress_signs(values, error, count, bits, scale)` fills `bits` and the float32 scalar `scale`,
  and updates `error`.
- `average_signs(bits, weights, out)` fills `out` with the weighted sum of the rows' signs.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ds_accel._dispatch import Op
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.ops._layout import (
    FLOATS,
    check_disjoint,
    check_like,
    check_plain,
    check_writable,
    flat_views,
)


@torch.no_grad()
def compress_signs(
    values: Tensor, error: Tensor, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """The packed signs of `values + error`, and their scale: its norm over the root of its count.

    `error`, in float32, becomes what the scaled signs leave out. If the scale is not finite, it is
    NaN and `error` is left alone. Both tensors are flat. Give `count` if some elements are
    only zeros that hold a place.
    """
    _check_flat(values, "values")
    check_like(error, "error", values.shape, values.device, (torch.float32,))
    check_writable(error, "error")
    check_disjoint([(values, "values"), (error, "error")])
    count = len(values) if count is None else count
    if isinstance(count, bool) or not isinstance(count, int) or not 0 <= count <= len(values):
        raise ValueError(f"count must be from 0 to {len(values)}, not {count!r}")
    bits = torch.empty((len(values) + 7) // 8, dtype=torch.uint8, device=values.device)
    scale = torch.zeros((), dtype=torch.float32, device=values.device)
    if len(values):
        kernel = COMPRESS_SIGNS.select(values.device, values.dtype)[1]
        with flat_views([values, error], read_only=[0]) as (source, residual):
            kernel(source, residual, max(count, 1), bits, scale)
    return bits, scale


@torch.no_grad()
def average_signs(bits: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    """Fill the flat `out` with the mean, over the rows of `bits`, of their signs times `scales`."""
    _check_flat(out, "out")
    check_writable(out, "out")
    check_plain(bits, "bits")
    if bits.ndim != 2 or not len(bits) or 8 * bits.shape[1] < len(out):
        raise ValueError(f"bits must be rows of {len(out)} bits, not {tuple(bits.shape)} bytes")
    check_like(bits, "bits", bits.shape, out.device, (torch.uint8,))
    check_like(scales, "scales", bits.shape[:1], out.device, (torch.float32,))
    if len(out):
        kernel = AVERAGE_SIGNS.select(out.device, out.dtype)[1]
        with flat_views([out], read_only=[]) as (target,):
            kernel(bits.contiguous(), scales / len(scales), target)
    return out


def _check_flat(tensor: Tensor, what: str) -> None:
    check_plain(tensor, what)
    check_like(tensor, what, (tensor.numel(),), tensor.device, FLOATS)


def _reference_compress(
    values: Tensor, error: Tensor, count: int, bits: Tensor, scale: Tensor
) -> None:
    total = error + values
    # Long float32 sums stall, so the norm is taken in pieces.
    norms = torch.stack([torch.linalg.vector_norm(piece) for piece in total.split(2**20)])
    size = torch.linalg.vector_norm(norms) / math.sqrt(count)
    scale.copy_(size.where(size.isfinite(), math.nan))
    bits.copy_(packbits(total))
    total.addcmul_(unpackbits(bits, len(total)), scale, value=-1)
    torch.where(scale.isnan(), error, total, out=error)


def _reference_average(bits: Tensor, weights: Tensor, out: Tensor) -> None:
    total = unpackbits(bits[0], len(out)).mul_(weights[0])
    for row, weight in zip(bits[1:], weights[1:], strict=True):
        total.addcmul_(unpackbits(row, len(out)), weight)
    out.copy_(total)


COMPRESS_SIGNS: Op[Callable[[Tensor, Tensor, int, Tensor, Tensor], None]] = Op(
    "compress_signs", _reference_compress, tuned_reference=True
)
AVERAGE_SIGNS: Op[Callable[[Tensor, Tensor, Tensor], None]] = Op(
    "average_signs", _reference_average, tuned_reference=True
)
