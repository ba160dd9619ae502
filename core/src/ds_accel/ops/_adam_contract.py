"""The contract of the `adam` op, and its reference kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel._dispatch import Op

HALF_DTYPES = (torch.bfloat16, torch.float16)


def state_dtype(param_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if param_dtype in HALF_DTYPES else param_dtype


@dataclass(frozen=True, kw_only=True)
class AdamConfig:
    """One step's hyperparameters. A tensor `lr` lets a device read it without a synchronize."""

    lr: float | Tensor = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lr, Tensor):
            if self.lr.numel() != 1:
                raise ValueError(f"a tensor lr must have one element, not {self.lr.numel()}")
        elif not math.isfinite(self.lr):
            raise ValueError(f"lr must be finite, not {self.lr}")
        limits = {"beta1": 1, "beta2": 1, "eps": math.inf, "weight_decay": math.inf}
        for name, limit in limits.items():
            if not 0 <= getattr(self, name) < limit:
                raise ValueError(f"{name} must be in [0, {limit}), not {getattr(self, name)}")


class AdamTensors(NamedTuple):
    """Parallel lists with one entry per parameter. All but `grads` are updated in place.

    Moments are float32 for 16-bit parameters, and otherwise of the parameter's dtype. `steps` are
    float32 scalars on the parameter's device that count the steps already taken. `masters` has a
    float32 copy of each 16-bit parameter and None for the others. Giving `max_exp_avg_sqs`
    selects AMSGrad. An empty list stands for a column that is not used.
    """

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]
    masters: Sequence[Tensor | None] = ()
    max_exp_avg_sqs: Sequence[Tensor] = ()


class AdamKernel:
    """The reference kernel, and the base of every other. Requests are (param, grad) dtypes.

    A kernel is built for one batch, and is given that batch again at each call. A batch is valid
    and not empty: one device, one parameter dtype, one gradient dtype, real numbers, no empty
    tensor, and for each parameter, dense tensors with the same order in memory. Between calls only
    the gradients' addresses may change, so a kernel may keep a table of the others. It must keep
    no reference to the tensors.
    """

    def __init__(self, batch: AdamTensors) -> None:
        pass

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        """The sum of the gradients' squares, as a scalar on their device; float64 if it has it."""
        norms = [torch.linalg.vector_norm(grad, dtype=torch.float64) for grad in batch.grads]
        return torch.stack(norms).square().sum()

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        """Take one step, exactly as torch.optim.Adam defines it, and add one to `steps`.

        Gradients count as multiplied by `grad_factor`, a float32 scalar on the device. If that is
        NaN, nothing may change. Where a master does not round to its parameter, the user has
        written the parameter, and it replaces the master first.
        """
        factor = 1.0 if grad_factor is None else float(grad_factor)
        if math.isnan(factor):
            return
        lr = float(config.lr)
        for index, param in enumerate(batch.params):
            weight = current_weight(param, batch.masters[index] if batch.masters else None)
            grad = batch.grads[index].to(weight.dtype) * (-factor if config.maximize else factor)
            if config.weight_decay and config.decoupled:
                weight.mul_(1 - lr * config.weight_decay)
            elif config.weight_decay:
                grad.add_(weight, alpha=config.weight_decay)
            step = float(batch.steps[index].add_(1))
            first, second = batch.exp_avgs[index], batch.exp_avg_sqs[index]
            first.mul_(config.beta1).add_(grad, alpha=1 - config.beta1)
            second.mul_(config.beta2).addcmul_(grad, grad, value=1 - config.beta2)
            if batch.max_exp_avg_sqs:
                peak = batch.max_exp_avg_sqs[index]
                second = torch.maximum(peak, second, out=peak)
            spread = second.sqrt().div_(math.sqrt(1 - config.beta2**step)).add_(config.eps)
            weight.addcdiv_(first, spread, value=-lr / (1 - config.beta1**step))
            if weight is not param:
                param.copy_(weight)


def current_weight(param: Tensor, master: Tensor | None) -> Tensor:
    if master is None:
        return param
    return master.copy_(torch.where(master.to(param.dtype) == param, master, param))


KernelFactory = Callable[[AdamTensors], AdamKernel]
Offload = Callable[[KernelFactory, AdamTensors], AdamKernel]
"""Builds a kernel for a batch whose state is on the host, given the host's own kernel."""

ADAM: Op[KernelFactory] = Op("adam", AdamKernel, dtype_count=2)
