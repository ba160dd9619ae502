"""1-bit LAMB: arXiv 2104.06069."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT

from ds_train._onebit.adam import OneBitAdam
from ds_train._onebit.checks import check_range
from ds_train._onebit.slot import Slot


class OneBitLamb(OneBitAdam):
    """LAMB for `freeze_step` steps, keeping a running trust ratio for each parameter. Then
    compressed momentum, with that ratio rescaled by how far the variance has drifted.

    Other arguments are `OneBitAdam`'s.
    """

    _KIND = "OneBitLamb"

    def __init__(
        self,
        params: ParamsT,
        *arguments: Any,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
        **options: Any,
    ) -> None:
        self._own_defaults = {
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
            "coeff_beta": coeff_beta,
            "factor_max": factor_max,
            "factor_min": factor_min,
            "factor_threshold": factor_threshold,
        }
        super().__init__(params, *arguments, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.defaults.update(self._own_defaults)
        settings = {**self.defaults, **param_group}
        for name in self._own_defaults:
            check_range(name, settings[name], 1 if name == "coeff_beta" else math.inf)
        for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            if settings[low] > settings[high]:
                raise ValueError(f"{low} is {settings[low]}, above {high}")
        super().add_param_group(param_group)

    def _exact_step(self, slot: Slot) -> None:
        weight, state = slot.weight(), slot.state
        _load_update(slot, weight)
        ratio, beta = _trust_ratio(slot, weight), slot.group["coeff_beta"]
        share = (1 - beta) / (1 - beta ** state["step"])  # an unbiased running mean
        state["trust_ratio"] = state.get("trust_ratio", ratio).lerp(ratio, share)
        _move(slot, weight, ratio)

    def _follow_momentum(self, slot: Slot) -> None:
        group, state = slot.group, slot.state
        if state["step"] <= self.freeze_step or "trust_ratio" not in state or not slot.work.numel():
            slot.momentum.copy_(slot.work)  # a late starter finds its ratio over as many steps
            self._exact_step(slot)
            return
        factor, weight = _drift(slot), slot.weight()
        _load_update(slot, weight)
        if group["weight_decay"]:  # the variance has no say in the decay's share of the update
            adam_norm = vector_norm(slot.momentum) * slot.unbias(0, state["step"])
            share = (adam_norm / vector_norm(slot.work)).nan_to_num_(0).clamp_(max=1)
            factor = factor * share + (1 - share)
        last, leeway = state.get("factor", torch.ones_like(factor)), group["factor_threshold"]
        factor = factor.clamp(group["factor_min"], group["factor_max"])
        state["factor"] = factor.clamp(last * (1 - leeway), last * (1 + leeway))
        _move(slot, weight, state["trust_ratio"] * state["factor"])


def _drift(slot: Slot) -> Tensor:
    """Keep the new momentum. Returns the most that the frozen denominator exceeds a fresh one.

    The fresh variance is held over the frozen denominator's square.
    """
    state, (beta1, beta2) = slot.state, slot.group["betas"]
    if "fresh_variance" not in state:
        state["fresh_variance"] = torch.full_like(slot.work, 1 / slot.unbias(1, state["step"] - 1))
        state["fresh_variance"].view(-1).index_fill_(0, slot.dormant, math.inf)
    # (1 - beta1) times the gradient that would have made this change
    implied = torch.sub(slot.work, slot.momentum, alpha=beta1, out=slot.momentum)
    fresh: Tensor = state["fresh_variance"].mul_(beta2 or 1e-30)  # 0 would turn infinity into NaN
    fresh.addcmul_(implied, implied, value=(1 - beta2) / (1 - beta1) ** 2)
    slot.momentum.copy_(slot.work)
    return (fresh.amin() * slot.unbias(1, state["step"])).rsqrt_()


def _load_update(slot: Slot, weight: Tensor) -> None:
    """LAMB's update, before its trust ratio, into `work`."""
    torch.mul(slot.momentum, slot.unbias(0, slot.state["step"]), out=slot.work)
    if slot.group["weight_decay"]:
        slot.work.add_(weight, alpha=slot.group["weight_decay"])


def _trust_ratio(slot: Slot, weight: Tensor) -> Tensor:
    size, length = vector_norm(weight), vector_norm(slot.work)
    ratio = (size / length).clamp_(slot.group["min_coeff"], slot.group["max_coeff"])
    return torch.where((size > 0) & (length > 0), ratio, 1)


def _move(slot: Slot, weight: Tensor, ratio: Tensor) -> None:
    slot.publish(weight.addcmul_(slot.work, ratio, value=-float(slot.group["lr"])))
