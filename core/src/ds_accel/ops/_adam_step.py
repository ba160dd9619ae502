"""The front of the `adam` op: one pass for the norm if it is needed, and one for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel.ops._adam_contract import AdamConfig, AdamKernel, AdamTensors
from ds_accel.ops._adam_plan import AdamPlan, Launch


class AdamOutcome(NamedTuple):
    """Scalars on the device, so that a step needs no synchronize."""

    grad_norm: Tensor  # unscaled, before clipping
    grad_factor: Tensor

    @property
    def skipped(self) -> Tensor:
        return self.grad_factor.isnan()


class PlannedGroup(NamedTuple):
    plan: AdamPlan
    tensors: AdamTensors
    config: AdamConfig
    idle: Set[int] = frozenset()  # positions of parameters that have no gradient this time


def adam(
    tensors: AdamTensors,
    config: AdamConfig,
    *,
    max_grad_norm: float | None = None,
    grad_scale: Tensor | None = None,
) -> AdamOutcome | None:
    """Take one Adam step in place. Bad input raises before anything changes.

    Gradients are divided by `grad_scale` and clipped to a global `max_grad_norm` on the fly, and
    are never written. With either, a non-finite gradient skips the step and an outcome is
    returned. This validates at every call; `FusedAdam` does so only when something has changed.
    """
    with torch.no_grad():
        group = PlannedGroup(AdamPlan(tensors), tensors, config)
        return run_step([group], max_grad_norm, grad_scale)


class PlannedAdam:
    """`adam` for a caller that steps the same tensors again: it validates when they change."""

    _plan: AdamPlan | None = None

    def step(self, tensors: AdamTensors, config: AdamConfig) -> None:
        with torch.no_grad():
            if self._plan is None or not self._plan.fits(tensors):
                self._plan = AdamPlan(tensors)
            run_step([PlannedGroup(self._plan, tensors, config)], None, None)


def check_max_grad_norm(value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"max_grad_norm must be a positive number or None, not {value!r}")


def _sum_squares(launches: list[Launch]) -> Tensor:
    return add_up([launch.kernel.sum_squares(launch.batch) for launch in launches])


def run_step(
    groups: Sequence[PlannedGroup],
    max_grad_norm: float | None,
    grad_scale: Tensor | None,
    found_inf: Tensor | None = None,
    sum_squares: Callable[[list[Launch]], Tensor] = _sum_squares,
) -> AdamOutcome | None:
    check_max_grad_norm(max_grad_norm)
    if grad_scale is not None and (not isinstance(grad_scale, Tensor) or grad_scale.numel() != 1):
        raise ValueError(f"grad_scale must be a tensor with one element, not {grad_scale!r}")
    launches = [group.plan.launches(group.tensors, group.idle) for group in groups]
    for group in groups:
        group.plan.mark_modified(group.tensors, group.idle)  # while their headers are in cache
    outcome = factor = None
    if max_grad_norm is not None or grad_scale is not None or found_inf is not None:
        every_launch = [launch for its_launches in launches for launch in its_launches]
        squares = sum_squares(every_launch)
        kernel = every_launch[0].kernel if every_launch else AdamKernel
        scale = None if grad_scale is None else grad_scale.reshape(()).to(squares.device)
        norm, factor = kernel.grad_factor(squares, max_grad_norm, scale)
        if found_inf is not None:  # a sharded scaler may have seen what this rank has not
            seen = torch.as_tensor(found_inf, device=factor.device).reshape(()) != 0
            factor.masked_fill_(seen, math.nan)
        outcome = AdamOutcome(norm, factor)

    for group, its_launches in zip(groups, launches, strict=True):
        for launch in its_launches:
            device = launch.batch.params[0].device
            local_factor = None if factor is None else factor.to(device)
            launch.kernel.update(launch.batch, group.config, local_factor)
            for tensor, staged in launch.copy_back:
                tensor.copy_(staged)
        for index in set(group.plan.empty) - group.idle:
            step = group.tensors.steps[index]
            step.add_(1 if outcome is None else ~outcome.skipped.to(step.device))
    return outcome


def add_up(parts: Sequence[Tensor]) -> Tensor:
    if not parts:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    total = parts[0]
    for part in parts[1:]:
        total = total + part.to(total.device)
    return total
