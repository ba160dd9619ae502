"""Signs, eight to a byte."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.contracts import Input, Op, Output, Scalar
from ds_accel.tensors import FLOATS, check_plain

_FLOATS = (*FLOATS, torch.float64)
_BYTES = "(count + 7) // 8"


@torch.no_grad()
def packbits(x: Tensor) -> Tensor:
    """A uint8 tensor with one bit for each element: 1 if `x >= 0`. -0.0 gives 1, and NaN 0.

    Elements are taken in row-major order, the first into the top bit. Padding bits are 0.
    """
    check_plain(x, "x")
    _check_float(x.dtype)
    bits: Tensor = PACKBITS(x)
    return bits


def unpackbits(bits: Tensor, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The first `count` bits, as +1 for a 1 and -1 for a 0."""
    check_plain(bits, "bits")
    _check_float(dtype)
    if bits.dtype != torch.uint8:
        raise TypeError(f"bits must be torch.uint8, not {bits.dtype}")
    if not 0 <= Scalar(int).converted("count", count) <= 8 * bits.numel():
        raise ValueError(f"count must be from 0 to {8 * bits.numel()}, not {count!r}")
    signs: Tensor = UNPACKBITS(bits.reshape(-1)[: (count + 7) // 8], count=count, dtype=dtype)
    return signs


def _check_float(dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"signs are taken from and given as floats, not {dtype}")


def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8, device=device)


def _packbits(source: Tensor, out: Tensor) -> None:
    """Write a 1 bit where `source >= 0`, and otherwise a 0. -0.0 gives 1, and NaN gives 0.

    The first element goes into the top bit. Padding bits are 0.
    """
    signs = out.new_zeros(8 * len(out))
    signs[: len(source)] = source >= 0
    out.copy_((signs.view(-1, 8) * _bit_values(out.device)).sum(1))


def _unpackbits(source: Tensor, out: Tensor) -> None:
    """+1 for each bit that is set and -1 for each other, starting from the top bit."""
    is_set = (source.unsqueeze(1) & _bit_values(out.device)).view(-1)[: len(out)] != 0
    out.copy_(is_set).mul_(2).sub_(1)


PACKBITS = Op(
    "packbits",
    _packbits,
    {"source": Input("*count"), "out": Output(_BYTES, torch.uint8)},
    dtypes={"dtype": _FLOATS},
    checked=FLOATS,
    cases=f"{__name__}.cases:PACKBITS",
)
UNPACKBITS = Op(
    "unpackbits",
    _unpackbits,
    {"source": Input(_BYTES, torch.uint8), "out": Output("count")},
    dtypes={"dtype": _FLOATS},
    checked=FLOATS,
    cases=f"{__name__}.cases:UNPACKBITS",
)
