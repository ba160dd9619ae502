"""Elements that get their first gradient while the variance is frozen, such as a rare token's.

They have no variance, and so would never train. The ranks tell each other where they are, as runs
of positions, and give them the mean square of those first gradients.
"""

from __future__ import annotations

from collections.abc import Mapping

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
            mine[index] = square, _runs(slot.dormant[gradients != 0])
    everyone = backend.gather_objects(mine)
    for index, slot in slots.items():
        reports = [theirs[index] for theirs in everyone if index in theirs]
        if not reports:
            continue
        state = slot.state
        state["variance_step"] = max(state["variance_step"], 1)
        square = sum(square for square, _ in reports) / len(reports)
        variance = max(square / slot.unbias(1, state["variance_step"]), 1e-37)
        edges = torch.zeros(slot.param.numel() + 1, dtype=torch.int32, device="cpu")
        for _, runs in reports:
            starts, ends = torch.tensor(runs, device="cpu")
            edges[starts] += 1
            edges[ends] -= 1
        woken = (edges[:-1].cumsum_(0) > 0).view(slot.param.shape).to(slot.param.device)
        state["exp_avg_sq"].masked_fill_(woken, variance)
        if "fresh_variance" in state:
            state["fresh_variance"].masked_fill_(woken, 1 / slot.unbias(1, state["step"]))
        slot.variance_changed()


def _first_gradients(slot: Slot) -> Tensor:
    grad = slot.param.grad
    return slot.dormant[:0] if grad is None else grad.reshape(-1)[slot.dormant]


def _runs(positions: Tensor) -> list[list[int]]:
    """The starts and the ends of the runs of consecutive numbers."""
    gaps = positions.diff() != 1
    starts = [int(positions[0]), *positions[1:][gaps].tolist()]
    return [starts, [*(positions[:-1][gaps] + 1).tolist(), int(positions[-1]) + 1]]
