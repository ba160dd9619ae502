"""Running a step's launches: one pass for the norm if it is needed, and one for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ds_accel.optim._batch import Launch
from ds_accel.optim._clipping import Outcome, norm_limit
from ds_accel.optim._rule import UpdateKernel
from ds_accel.optim._sharding import Spread, add_up

Squares = Sequence[tuple[Spread, Tensor]]


def check_scaling(max_grad_norm: object, grad_scale: object = None) -> None:
    norm_limit(max_grad_norm)
    if grad_scale is not None and (not isinstance(grad_scale, Tensor) or grad_scale.numel() != 1):
        raise ValueError(f"grad_scale must be a tensor with one element, not {grad_scale!r}")


def _local_total(squares: Squares) -> Tensor:
    return add_up([part for _, part in squares])


def run_step(
    launches: Sequence[Launch],
    max_grad_norm: float | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    total: Callable[[Squares], Tensor] = _local_total,
) -> Outcome | None:
    for launch in launches:  # autograd cannot see writes through raw pointers
        torch.autograd.graph.increment_version(launch.modified)
    outcome = None
    if max_grad_norm is not None or grad_scale is not None or found_inf is not None:
        squares = total([(x.spread, x.kernel.sum_squares(x.batch)) for x in launches if x.kernel])
        kernel = next((launch.kernel for launch in launches if launch.kernel), UpdateKernel)
        scale = None if grad_scale is None else grad_scale.reshape(()).to(squares.device)
        outcome = Outcome(*kernel.grad_factor(squares, norm_limit(max_grad_norm), scale))
        if found_inf is not None:  # a sharded scaler may have seen what this rank has not
            seen = torch.as_tensor(found_inf, device=outcome.grad_factor.device).reshape(()) != 0
            outcome.grad_factor.masked_fill_(seen, math.nan)

    for launch in launches:
        if launch.kernel is None:
            for step in launch.batch.steps:
                step.add_(1 if outcome is None else ~outcome.skipped.to(step.device))
            continue
        device = launch.batch.params[0].device
        factor = None if outcome is None else outcome.grad_factor.to(device)
        launch.kernel.update(launch.batch, launch.config, factor)
        for tensor, staged in launch.copy_back:
            tensor.copy_(staged)
    return outcome
