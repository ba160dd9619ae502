"""The int8 and int4 formats of a matrix, in plain torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

PANEL_ROWS = 16  # that are interleaved
GROUP = 32  # columns that share a scale
LARGEST_WEIGHT = 1e7  # int4's scales end not far above it

_PIECE = 2**22  # weights that are held as floats at once
_NOT_FINITE = -64  # as a scale, it is a NaN in both formats


def rotated(x: Tensor) -> Tensor:
    """Each group times the Hadamard matrix. Doing this twice multiplies by GROUP.

    It spreads an outlier over its group, so that the other values keep their precision.
    """
    groups = x.reshape(-1, GROUP)
    # With `out`, autocast leaves the product alone.
    return torch.mm(groups, _hadamard(x.device, x.dtype), out=torch.empty_like(groups)).view(
        x.shape
    )


@functools.cache
def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
    return torch.tensor(signs, dtype=dtype, device=device)


def scale_and_zero(words: Tensor, bits: int) -> tuple[Tensor, Tensor | int]:
    """From the stored 16 bits. A rotated weight is `scale * (code - zero)`."""
    if bits == 8:
        return words.view(torch.bfloat16).float(), 128
    wide = words.int()
    # As one of float's 64 highest exponents, so that the last is not finite.
    scale = ((wide & 0xFFC0) << 13 | 0x60000000).view(torch.float32) * 2.0**-105
    return scale, (wide & 63).float() / 4


def dequantize_rows(codes: Tensor, words: Tensor) -> Tensor:
    """From `[..., groups, bits, 4]` and `[..., groups]`, to float32 rows with their padding."""
    bits = codes.shape[-2]
    scale, zero = scale_and_zero(words.unsqueeze(-1), bits)
    whole = codes if bits == 8 else torch.cat([codes & 15, codes >> 4], -2)
    return rotated(whole.flatten(-2).float().sub_(zero)).mul_(scale).flatten(-2)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """A float32 matrix, with its padding."""
    return dequantize_rows(codes.permute(0, 3, 1, 2, 4), scales.transpose(1, 2)).flatten(0, 1)


def pieces(scales: Tensor) -> Iterator[tuple[slice, slice]]:
    """A few panels at a time, and their rows."""
    step = max(1, _PIECE // (max(1, scales.shape[1]) * PANEL_ROWS * GROUP))
    for first in range(0, len(scales), step):
        yield slice(first, first + step), slice(first * PANEL_ROWS, (first + step) * PANEL_ROWS)


def quantize_panels(weight: Tensor, codes: Tensor, scales: Tensor) -> None:
    panels, groups, bits, _, _ = codes.shape
    padding = 0, groups * GROUP - weight.shape[1], 0, panels * PANEL_ROWS - len(weight)
    padded = functional.pad(weight.float() / GROUP, padding)
    grouped = rotated(padded).view(panels, PANEL_ROWS, groups, GROUP)
    best = torch.full_like(grouped[..., :1], _NOT_FINITE, dtype=torch.int16)
    least = torch.full_like(grouped[..., :1], math.inf)
    for words in (_int8_candidates if bits == 8 else int4_candidates)(grouped):
        scale, zero = scale_and_zero(words, bits)
        unrounded = grouped / scale + zero
        error = (_rounded(unrounded, bits) - unrounded).norm(dim=-1, keepdim=True) * scale
        is_better = error < least
        best, least = words.where(is_better, best), error.where(is_better, least)
    scale, zero = scale_and_zero(best, bits)
    whole = _rounded((grouped / scale + zero).nan_to_num(), bits).to(torch.uint8)
    store(whole, best.squeeze(-1), codes, scales)


def store(whole: Tensor, words: Tensor, codes: Tensor, scales: Tensor) -> None:
    """From a byte for each code, as `[panel, row, group, column]`, and a word for each group."""
    bits = codes.shape[2]
    packed = whole if bits == 8 else whole[..., :16] | whole[..., 16:] << 4
    codes.copy_(packed.unflatten(-1, (bits, 4)).permute(0, 2, 3, 1, 4))
    scales.copy_(words.transpose(1, 2))


def _rounded(unrounded: Tensor, bits: int) -> Tensor:
    return unrounded.round().clamp_(0, 2**bits - 1)


def _int8_candidates(grouped: Tensor) -> Iterator[Tensor]:
    """A slightly coarser scale often happens to lie nearer to the weights."""
    finest = grouped.abs().amax(-1, keepdim=True).clamp(min=2.0**-100) / 127
    for step in range(12):
        yield ((finest.view(torch.int32) >> 16) + step).short()


def int4_candidates(grouped: Tensor) -> Iterator[Tensor]:
    """Most of these scales clip the extremes, for the sake of the other weights."""
    low, high = grouped.aminmax(dim=-1, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    for share in (0.89, 0.925, 0.96, 0.995, 1.03):
        wanted = ((high - low) * (share / 15)).clamp(2.0**-40, 2.0**23) * 2.0**105
        words = (wanted.view(torch.int32) + 0x40000) >> 13 & 0xFFC0
        centred = 30 - 2 * (high + low) / scale_and_zero(words, 4)[0]
        centred.masked_fill_(high == low, 32)  # so that zeros stay zeros
        for shift in (-1, 0, 1):
            yield (words | (centred.nan_to_num().round().clamp(1, 62).int() + shift)).short()
