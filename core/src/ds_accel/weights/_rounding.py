"""Rounding to bf16 so that small updates count.

Pretrained bf16 weights lie exactly on bf16's grid, and fine-tuning moves most of them by less than
half a step of it. Rounding to nearest would then undo their training. So each weight is first
moved to a random place among the values that round to it. An update of a tenth of a step then
moves one weight in ten, and the rounded model is on average the trained one.
"""

from __future__ import annotations

import torch
from torch import Tensor

_PERIOD = 65521  # a prime, so that no two rows of a matrix start alike


def dither(weights: Tensor, first: int = 0) -> Tensor:
    """An int8 offset for each weight, in 256ths of a step. Zero has no such steps, and gets none.

    `first` is the place of their first element in the whole tensor, which alone decides them.
    """
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(-127, 128, (_PERIOD,), generator=generator, dtype=torch.int8)
    offsets = table.roll(-first).to(weights.device).repeat(-(-weights.numel() // _PERIOD))
    return offsets[: weights.numel()].view(weights.shape) * (weights != 0)


def dithered(weights: Tensor, first: int = 0) -> Tensor:
    """The weights with their offsets, in float32."""
    bits = weights.to(torch.float32, copy=True).view(torch.int32)
    return bits.add_(dither(weights, first), alpha=256).view(torch.float32)
