"""Cases for `compress_signs` and `average_signs`, against float64."""

from __future__ import annotations

import math

import torch

from ds_accel.conformance import Guards, require, require_close
from ds_accel.contracts import kernel_for
from ds_accel.ops import average_signs, compress_signs
from ds_accel.ops._bits.cases import packed

_LENGTHS = (1, 7, 9, 64, 100, 140_003)


def _compress_lengths(device: torch.device, dtype: torch.dtype) -> None:
    for offset, length in enumerate(_LENGTHS):
        guards, values, carried = Guards(device), torch.randn(length).to(dtype), torch.randn(length)
        error, scale = guards.around(carried, offset % 3), guards.around(torch.zeros(1))[0]
        bits = guards.around(torch.full(((length + 7) // 8,), 0xFF, dtype=torch.uint8))
        kernel, count = kernel_for("compress_signs", device, dtype), length - offset
        kernel(guards.around(values, offset), error, count, bits, scale)
        total = values.double() + carried
        exact = total.norm() / math.sqrt(count)
        require(bits.tolist() == packed(total), f"wrong bits at length {length}")
        require_close(scale, exact, "the scale")
        require_close(error.cpu() + total.sign().float() * scale.cpu(), total, "the error")
        guards.check()


def _compress_special_values(device: torch.device, dtype: torch.dtype) -> None:
    values, error = torch.zeros(67, dtype=dtype, device=device), torch.zeros(67, device=device)
    require(compress_signs(values, error)[1] == 0 and not error.any(), "zeros gave a scale")
    for value in (math.inf, -math.inf, math.nan):
        values[-1] = value
        scale = compress_signs(values, error.fill_(2))[1]
        require(scale.isnan() and (error == 2).all(), f"{value} was not kept out of the error")


def _average_lengths(device: torch.device, dtype: torch.dtype) -> None:
    for offset, length in enumerate(_LENGTHS):
        guards, rows = Guards(device), offset % 3 + 1
        signs, scales = torch.randn(rows, length + 16).sign().double(), torch.rand(rows)
        bits = torch.tensor(list(map(packed, signs)), dtype=torch.uint8, device=device)
        out = guards.around(torch.full((length,), math.nan, dtype=dtype), offset % 2)
        average_signs(bits, scales.to(device), out)
        require_close(out, scales.double() @ signs[:, :length] / rows, f"the mean of {length}")
        guards.check()


COMPRESS_SIGNS = {
    "lengths and bounds": _compress_lengths,
    "special values": _compress_special_values,
}
AVERAGE_SIGNS = {"lengths and bounds": _average_lengths}
