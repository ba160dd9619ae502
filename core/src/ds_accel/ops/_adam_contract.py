"""The contract of the `adam` op, and its reference kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel._dispatch import Op

HALF_DTYPES = (torch.bfloat16, torch.float16)
CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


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

    @property
    def sign(self) -> float:
        return -1.0 if self.maximize else 1.0

    @property
    def l2(self) -> float:
        """How much of the weight is added to the gradient."""
        return 0.0 if self.decoupled else float(self.weight_decay)

    @property
    def decay(self) -> float:
        """The weight is multiplied by `1 - lr * decay`."""
        return float(self.weight_decay) if self.decoupled else 0.0

    @property
    def log_betas(self) -> list[float]:
        """For kernels with float32 arguments, which hold log(0.999) far better than 0.999."""
        return [math.log(beta) if beta else -1e30 for beta in (self.beta1, self.beta2)]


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

    @staticmethod
    def grad_factor(
        squares: Tensor, max_norm: float | None, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The unscaled norm, and the float32 factor that unscales and clips. Both are scalars.

        The factor is NaN if the norm is not finite. Override this only to save launches.
        """
        norm = squares.sqrt() if scale is None else squares.sqrt() / scale
        factor = torch.ones_like(norm)
        if max_norm is not None:
            factor = (max_norm / (norm + CLIP_EPSILON)).clamp_(max=1)
        if scale is not None:
            factor /= scale
        return norm, factor.float().where(norm < math.inf, math.nan)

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
        for index, weight in enumerate(self.current_weights(batch)):
            grad = batch.grads[index].to(weight.dtype) * (config.sign * factor)
            if config.decay:
                weight.mul_(1 - lr * config.decay)
            if config.l2:
                grad.add_(weight, alpha=config.l2)
            step = float(batch.steps[index].add_(1))
            first, second = batch.exp_avgs[index], batch.exp_avg_sqs[index]
            first.mul_(config.beta1).add_(grad, alpha=1 - config.beta1)
            second.mul_(config.beta2).addcmul_(grad, grad, value=1 - config.beta2)
            if batch.max_exp_avg_sqs:
                peak = batch.max_exp_avg_sqs[index]
                second = torch.maximum(peak, second, out=peak)
            spread = second.sqrt().div_(math.sqrt(1 - config.beta2**step)).add_(config.eps)
            weight.addcdiv_(first, spread, value=-lr / (1 - config.beta1**step))
        self.round_into_params(batch)

    @staticmethod
    def current_weights(batch: AdamTensors) -> list[Tensor]:
        """What to update: the masters, with any stale element mended, or else the parameters."""
        return [
            param
            if master is None
            else master.copy_(torch.where(master.to(param.dtype) == param, master, param))
            for param, master in zip_longest(batch.params, batch.masters)
        ]

    @staticmethod
    def round_into_params(batch: AdamTensors) -> None:
        for param, master in zip(batch.params, batch.masters, strict=False):
            if master is not None:
                param.copy_(master)


KernelFactory = Callable[[AdamTensors], AdamKernel]
Offload = Callable[[KernelFactory, AdamTensors], AdamKernel]
"""Builds a kernel for a batch whose state is on the host, given the host's own kernel."""

ADAM: Op[KernelFactory] = Op("adam", AdamKernel, dtype_count=2)
