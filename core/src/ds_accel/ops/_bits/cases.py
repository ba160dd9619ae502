"""Cases for `packbits` and `unpackbits`, against plain Python on float64 values."""

from __future__ import annotations

import math

import torch

from ds_accel.conformance import Guards, require
from ds_accel.contracts import kernel_for
from ds_accel.ops import packbits

_LENGTHS = (1, 7, 8, 9, 31, 64, 100, 8191, 40_003)


def packed(values: torch.Tensor) -> list[int]:
    digits = "".join("1" if value >= 0 else "0" for value in values.double().flatten().tolist())
    return [int(digits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(digits), 8)]


def _pack_lengths(device: torch.device, dtype: torch.dtype) -> None:
    for offset, length in enumerate(_LENGTHS):
        guards, values = Guards(device), torch.randn(length).to(dtype)
        out = guards.around(torch.full(((length + 7) // 8,), 0xFF, dtype=torch.uint8), offset % 3)
        kernel_for("packbits", device, dtype)(guards.around(values, offset % 2), out)
        require(out.tolist() == packed(values), f"wrong bits at length {length}")
        guards.check()


def _pack_special_values(device: torch.device, dtype: torch.dtype) -> None:
    subnormal = torch.finfo(dtype).tiny / 4
    for value in (0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, subnormal, -subnormal):
        values = torch.full((67,), value, dtype=dtype)
        require(packbits(values.to(device)).tolist() == packed(values), f"wrong bit for {value}")


def _pack_strided(device: torch.device, dtype: torch.dtype) -> None:
    values = torch.randn(9, 14).to(dtype)
    bits = packbits(values.to(device).t()[::2])
    require(bits.tolist() == packed(values.t()[::2]), "wrong bits for a strided tensor")


def _unpack_lengths(device: torch.device, dtype: torch.dtype) -> None:
    for offset, length in enumerate(_LENGTHS):
        guards, bits = Guards(device), torch.randint(256, ((length + 7) // 8,), dtype=torch.uint8)
        out = guards.around(torch.zeros(length, dtype=dtype), offset % 2)
        kernel_for("unpackbits", device, dtype)(guards.around(bits, offset % 3), out)
        digits = "".join(f"{byte:08b}" for byte in bits.tolist())[:length]
        require(out.tolist() == [2 * int(d) - 1 for d in digits], f"wrong signs at length {length}")
        guards.check()


PACKBITS = {
    "lengths and bounds": _pack_lengths,
    "special values": _pack_special_values,
    "strided": _pack_strided,
}
UNPACKBITS = {"lengths and bounds": _unpack_lengths}
