"""The two halves of a 1-bit exchange."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.tensors import check_like, check_plain


@torch.no_grad()
def compress_signs(
    values: Tensor, error: Tensor, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """The packed signs of `values + error`, and their scale: its norm over the root of its count.

    `error`, in float32, becomes what the scaled signs leave out. If the scale is not finite, it is
    NaN and `error` is left alone. Both tensors are flat. Give `count` if some elements are
    only zeros that hold a place.
    """
    check_plain(values, "values")
    count = values.numel() if count is None else Scalar(int).converted("count", count)
    bits, scale = COMPRESS_SIGNS(values, error, count or 1)
    return bits, scale


@torch.no_grad()
def average_signs(bits: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    """Fill the flat `out` with the mean, over the rows of `bits`, of their signs times `scales`."""
    check_plain(bits, "bits")
    check_like(scales, "scales", bits.shape[:1], bits.device, (torch.float32,))
    AVERAGE_SIGNS(bits, scales / scales.numel(), out=out)
    return out


def _compress_signs(values: Tensor, error: Tensor, count: int, bits: Tensor, scale: Tensor) -> None:
    """Pack the signs of `values + error`. `scale` is that sum's norm over the root of `count`.

    `error` becomes what the scaled signs leave out. A scale that is not finite is stored as NaN,
    and then `error` must not change. The reference runs on the device's `packbits` and
    `unpackbits`, so this kernel is optional.
    """
    total = error + values
    # Long float32 sums stall, so the norm is taken in pieces.
    norms = torch.stack([torch.linalg.vector_norm(piece) for piece in total.split(2**20)])
    size = torch.linalg.vector_norm(norms) / math.sqrt(count)
    scale.copy_(size.where(size.isfinite(), math.nan))
    bits.copy_(packbits(total))
    total.addcmul_(unpackbits(bits, len(total)), scale, value=-1)
    torch.where(scale.isnan(), error, total, out=error)


def _average_signs(bits: Tensor, weights: Tensor, out: Tensor) -> None:
    """The weighted sum of the rows' signs.

    The reference runs on the device's `unpackbits`, so this kernel is optional.
    """
    total = unpackbits(bits[0], len(out)).mul_(weights[0])
    for row, weight in zip(bits[1:], weights[1:], strict=True):
        total.addcmul_(unpackbits(row, len(out)), weight)
    out.copy_(total)


COMPRESS_SIGNS = Op(
    "compress_signs",
    _compress_signs,
    {
        "values": Input("length"),
        "error": InPlace("length", torch.float32),
        "count": Scalar(int),
        "bits": Output("(length + 7) // 8", torch.uint8),
        "scale": Output("", torch.float32),
    },
    requires={"1 <= count <= max(length, 1)": "count must be from 0 to {length}, not {count}"},
    cases=f"{__name__}.cases:COMPRESS_SIGNS",
    tuned_reference=True,
)
AVERAGE_SIGNS = Op(
    "average_signs",
    _average_signs,
    {
        "bits": Input("rows, row_bytes", torch.uint8),
        "weights": Input("rows", torch.float32),
        "out": Output("length"),
    },
    requires={
        "rows > 0 and 8 * row_bytes >= length": (
            "bits must be rows of {length} bits, not ({rows}, {row_bytes}) bytes"
        )
    },
    cases=f"{__name__}.cases:AVERAGE_SIGNS",
    tuned_reference=True,
)
