"""The contract of the `adam` op, and its reference kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel.contracts import Op
from ds_accel.optim._adam.lean_state import decode_lean_state
from ds_accel.optim._rule import State, UpdateKernel, UpdateRule
from ds_accel.tensors import FLOATS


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


class AdamKernel(UpdateKernel):
    """One Adam step over many tensors. `load` gives a subclass of `ds_accel.ops.AdamKernel`.

    Override `update`, and `sum_squares` for speed. The class is built with one batch, and is given
    it again at each call. Only the gradients' addresses change in between, so it may keep a table
    of the others, as `AddressTable` does, but no reference to a tensor.

    A batch is an `AdamTensors`, of parallel lists: `params`, `grads`, `exp_avgs`, `exp_avg_sqs`,
    `steps`, `masters` (for 16-bit parameters) and `max_exp_avg_sqs` (for AMSGrad). State is
    float32. One parameter's tensors are dense and share an order in memory, which may be any.
    `config` is an `AdamConfig`.
    """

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
            exp_avg, exp_avg_sq = batch.exp_avgs[index], batch.exp_avg_sqs[index]
            exp_avg.mul_(config.beta1).add_(grad, alpha=1 - config.beta1)
            exp_avg_sq.mul_(config.beta2).addcmul_(grad, grad, value=1 - config.beta2)
            if batch.max_exp_avg_sqs:
                max_exp_avg_sq = batch.max_exp_avg_sqs[index]
                exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq, out=max_exp_avg_sq)
            bias_correction2 = 1 - config.beta2**step
            denominator = exp_avg_sq.sqrt().div_(math.sqrt(bias_correction2)).add_(config.eps)
            weight.addcdiv_(exp_avg, denominator, value=-lr / (1 - config.beta1**step))
        self.round_into_params(batch)


KernelFactory = Callable[[AdamTensors], AdamKernel]

ADAM = Op(
    "adam",
    AdamKernel,
    {},
    dtypes=dict.fromkeys(("param_dtype", "grad_dtype"), (*FLOATS, torch.float64)),
    checked=FLOATS,
    cases="ds_accel.optim._adam.cases:CASES",
)

_MOMENTS = {"exp_avg": State(), "exp_avg_sq": State()}
PLAIN_RULE = UpdateRule("Adam", ADAM, AdamTensors, _MOMENTS, convert=decode_lean_state)
AMSGRAD_RULE = UpdateRule(
    "Adam",
    ADAM,
    AdamTensors,
    {**_MOMENTS, "max_exp_avg_sq": State(optional=True)},
    convert=decode_lean_state,
)
