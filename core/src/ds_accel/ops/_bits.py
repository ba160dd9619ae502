"""The `packbits` and `unpackbits` ops: signs, eight to a byte.

A kernel is a function `(source, out) -> None` of two flat, contiguous, non-empty tensors on one
device. It must fill all of `out`. Requests give the dtype of the floats.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ds_accel._dispatch import Op
from ds_accel.ops._layout import check_plain, contiguous_values

BitsKernel = Callable[[Tensor, Tensor], None]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def packbits(x: Tensor) -> Tensor:
    """A uint8 tensor with a 1 for each `x >= 0`, so for -0.0 but not for NaN.

    Elements are taken in row-major order, the first into the top bit. Padding bits are 0.
    """
    check_plain(x, "x")
    _check_float(x.dtype)
    out = torch.empty((x.numel() + 7) // 8, dtype=torch.uint8, device=x.device)
    if x.numel():
        PACKBITS.select(x.device, x.dtype)[1](_flat(x), out)
    return out


def unpackbits(bits: Tensor, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The first `count` bits, as +1 for a 1 and -1 for a 0."""
    check_plain(bits, "bits")
    _check_float(dtype)
    if bits.dtype != torch.uint8:
        raise TypeError(f"bits must be torch.uint8, not {bits.dtype}")
    if isinstance(count, bool) or not isinstance(count, int) or not 0 <= count <= 8 * bits.numel():
        raise ValueError(f"count must be from 0 to {8 * bits.numel()}, not {count!r}")
    out = torch.empty(count, dtype=dtype, device=bits.device)
    if count:
        UNPACKBITS.select(bits.device, dtype)[1](_flat(bits)[: (count + 7) // 8], out)
    return out


def _check_float(dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"signs are taken from and given as floats, not {dtype}")


def _flat(tensor: Tensor) -> Tensor:
    return contiguous_values(tensor).view(-1)


def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([128, 64, 32, 16, 8, 4, 2, 1], dtype=torch.uint8, device=device)


def _reference_pack(source: Tensor, out: Tensor) -> None:
    signs = out.new_zeros(8 * len(out))
    signs[: len(source)] = source >= 0
    out.copy_((signs.view(-1, 8) * _bit_values(out.device)).sum(1))


def _reference_unpack(source: Tensor, out: Tensor) -> None:
    is_set = (source.unsqueeze(1) & _bit_values(out.device)).view(-1)[: len(out)] != 0
    out.copy_(is_set).mul_(2).sub_(1)


PACKBITS: Op[BitsKernel] = Op("packbits", _reference_pack)
UNPACKBITS: Op[BitsKernel] = Op("unpackbits", _reference_unpack)
