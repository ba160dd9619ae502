"""An Adam step as a function of lists of tensors."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ds_accel.optim._adam.contract import AMSGRAD_RULE, PLAIN_RULE, AdamConfig, AdamTensors
from ds_accel.optim._batch import Active
from ds_accel.optim._clipping import Outcome
from ds_accel.optim._planner import Planner
from ds_accel.optim._step import check_scaling, run_step


@torch.no_grad()
def adam(
    tensors: AdamTensors,
    config: AdamConfig,
    *,
    max_grad_norm: float | None = None,
    grad_scale: Tensor | None = None,
) -> Outcome | None:
    """Take one Adam step in place. Bad input raises before anything changes.

    Gradients are divided by `grad_scale` and clipped to a global `max_grad_norm` on the fly, and
    are never written. With either, a non-finite gradient skips the step and an outcome is
    returned. This validates at every call; `FusedAdam` does so only when something has changed.
    """
    check_scaling(max_grad_norm, grad_scale)
    return run_step(Planner().plan([_as_group(tensors, config)]), max_grad_norm, grad_scale)


class PlannedAdam:
    """`adam` for a caller that steps the same tensors again: it validates when they change."""

    _masters: list[bool] | None = None

    def step(self, tensors: AdamTensors, config: AdamConfig) -> None:
        masters = [master is not None for master in tensors.masters]
        if masters != self._masters:  # a plan looks only at the state that it expects
            self._planner, self._masters = Planner(), masters
        with torch.no_grad():
            run_step(self._planner.plan([_as_group(tensors, config)]))


def _as_group(tensors: AdamTensors, config: AdamConfig) -> Active:
    count = len(tensors.params)
    for name, column in zip(tensors._fields, tensors, strict=True):
        if len(column) != count and (len(column) or name not in tensors._field_defaults):
            raise ValueError(f"there are {count} params but {len(column)} {name}")
    states: list[dict[str, Any]] = [
        {"exp_avg": a, "exp_avg_sq": b, "step": step, "master": master, "max_exp_avg_sq": largest}
        for a, b, step, master, largest in zip_longest(*tensors[2:])
    ]
    rules = [AMSGRAD_RULE if len(tensors.max_exp_avg_sqs) else PLAIN_RULE] * count
    return Active(config, range(count), rules, tensors.params, tensors.grads, states)
