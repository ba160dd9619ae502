"""One parameter with its state, and the arithmetic that the three optimizers share."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ds_accel.optim import repair_master

_SETTINGS = "denominator_settings"  # those with which the momentum was last divided


class Slot:
    """`work` is this parameter's part of the flat float32 buffer that the ranks exchange.

    The momentum, and whatever is compressed, is held divided by Adam's denominator. Every element
    comes back with one magnitude, and only in those units is that a sane step for all of them.
    """

    def __init__(self, param: Tensor, state: dict[str, Any], work: Tensor) -> None:
        self.param, self.state, self.work = param, state, work
        self.group: dict[str, Any] = {}  # set at each step, since loading replaces the groups

    @staticmethod
    def new_state(param: Tensor) -> dict[str, Any]:
        zeros = functools.partial(
            torch.zeros, param.shape, dtype=torch.float32, device=param.device
        )
        return {"step": 0, "variance_step": 0, "momentum": zeros(), "exp_avg_sq": zeros()}

    @property
    def momentum(self) -> Tensor:
        momentum: Tensor = self.state["momentum"]
        return momentum

    def unbias(self, which: int, steps: int) -> float:
        """What makes an average over `steps`, with beta number `which`, unbiased."""
        return 1 / (1 - self.group["betas"][which] ** steps) if self.group["bias_correction"] else 1

    @functools.cached_property
    def denominator(self) -> Tensor:
        """It follows from the state alone, so it is the same on every rank and after a resume."""
        beta2, eps, is_inside, corrects = self.state.setdefault(_SETTINGS, self._settings())
        correction = 1 / (1 - beta2 ** max(self.state["variance_step"], 1)) if corrects else 1
        variance: Tensor = self.state["exp_avg_sq"] * correction
        root = variance.add_(eps).sqrt_() if is_inside else variance.sqrt_().add_(eps)
        return root if eps else root.masked_fill_(root == 0, 1)

    def follow_settings(self) -> None:
        """If the group's settings change the denominator, restate what is held over it."""
        if self.state.setdefault(_SETTINGS, self._settings()) == self._settings():
            return
        before = self.denominator
        self.variance_changed()
        ratio = before.div_(self.denominator)
        self.momentum.mul_(ratio)
        if "fresh_variance" in self.state:
            self.state["fresh_variance"].mul_(ratio).mul_(ratio)

    def _settings(self) -> list[Any]:
        group = self.group
        flags = bool(group["eps_inside_sqrt"]), bool(group["bias_correction"])
        return [float(group["betas"][1]), float(group["eps"]), *flags]

    @functools.cached_property
    def dormant(self) -> Tensor:
        """The flat positions of the elements that have never had a gradient."""
        positions: Tensor = (self.state["exp_avg_sq"].view(-1) == 0).nonzero().view(-1)
        return positions

    def variance_changed(self) -> None:
        self.state[_SETTINGS] = self._settings()
        for name in ("denominator", "dormant"):
            vars(self).pop(name, None)

    def load_gradient(self, factor: float) -> None:
        if self.param.grad is None:
            self.work.zero_()
        else:
            _scale(self.work.copy_(self.param.grad), factor)

    def load_scaled_gradient(self, factor: float) -> Tensor:
        """The gradient over the denominator, within the bound that a fresh variance would set."""
        if self.param.grad is None:
            return self.work.zero_()
        limit = 1 / math.sqrt(1 - self.group["betas"][1])
        torch.div(self.param.grad, self.denominator, out=self.work)
        return _scale(self.work, factor).clamp_(-limit, limit)

    def load_momentum(self, factor: float) -> None:
        """The next momentum, from this rank's gradient."""
        self.load_scaled_gradient(factor).lerp_(self.momentum, self.group["betas"][0])

    def advance_momentum(self) -> None:
        """By the scaled gradient in `work`."""
        self.momentum.lerp_(self.work, 1 - self.group["betas"][0])

    def update_moments(self) -> None:
        """Adam's, from the exact gradient in `work`."""
        beta2 = self.group["betas"][1]
        self.momentum.mul_(self.denominator)
        self.advance_momentum()
        self.state["exp_avg_sq"].mul_(beta2).addcmul_(self.work, self.work, value=1 - beta2)
        self.state["variance_step"] += 1
        self.variance_changed()
        self.momentum.div_(self.denominator)

    def weight(self) -> Tensor:
        """What to update, in float32. Where the user has written the parameter, that counts."""
        if self.param.dtype == torch.float32:
            return self.param
        if "master" not in self.state:
            self.state["master"] = self.param.float().contiguous()
        return repair_master(self.state["master"], self.param)

    def publish(self, weight: Tensor) -> None:
        if weight is not self.param:
            self.param.copy_(weight)

    def descend(self) -> None:
        """An AdamW step along the momentum."""
        lr = float(self.group["lr"])
        weight = _scale(self.weight(), 1 - lr * self.group["weight_decay"])
        self.publish(weight.sub_(self.momentum, alpha=lr * self.unbias(0, self.state["step"])))


def _scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)
