"""Elements that get their first gradient while the variance is frozen, such as a rare token's.

They have no variance, and so would never train. The ranks tell each other where they are, in a
deflated bitmap, and give them the mean square of those first gradients.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ds_train._onebit.backend import CompressedBackend
from ds_train._onebit.slot import Slot


def any_waking(slots: Mapping[int, Slot]) -> bool:
    return any(_first_gradients(slot).any() for slot in slots.values() if len(slot.dormant))


def wake(slots: Mapping[int, Slot], factor: float, backend: CompressedBackend) -> None:
    mine = {}
    for index, slot in slots.items():
        gradients = _first_gradients(slot)
        if gradients.any():
            square = float((gradients[gradients != 0].float() * factor).square().mean())
            mine[index] = (
                square,
                zlib.compress(np.packbits((gradients != 0).cpu().numpy()).tobytes()),
            )
    everyone = backend.gather_objects(mine)
    for index, slot in slots.items():
        reports = [theirs[index] for theirs in everyone if index in theirs]
        if not reports:
            continue
        state = slot.state
        state["variance_step"] = max(state["variance_step"], 1)
        square = sum(square for square, _ in reports) / len(reports)
        variance = max(square / slot.unbias(1, state["variance_step"]), 1e-37)
        bitmaps = [np.frombuffer(zlib.decompress(bitmap), np.uint8) for _, bitmap in reports]
        chosen = np.unpackbits(np.bitwise_or.reduce(bitmaps), count=len(slot.dormant))
        woken = slot.dormant[torch.from_numpy(chosen).to(slot.param.device, torch.bool)]
        state["exp_avg_sq"].view(-1).index_fill_(0, woken, variance)
        if "fresh_variance" in state:
            state["fresh_variance"].view(-1).index_fill_(
                0, woken, 1 / slot.unbias(1, state["step"])
            )
        slot.variance_changed()


def _first_gradients(slot: Slot) -> Tensor:
    grad = slot.param.grad
    return slot.dormant[:0] if grad is None else grad.reshape(-1)[slot.dormant]
