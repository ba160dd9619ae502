"""0/1 Adam: arXiv 2202.06009."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ds_train._onebit.base import CompressedOptimizer
from ds_train._onebit.checks import check_count
from ds_train._onebit.slot import Slot


class ZeroOneAdam(CompressedOptimizer):
    """AdamW whose ranks talk ever less.

    Until `var_freeze_step`, exact steps refresh the variance, at an interval that doubles after
    every `var_update_scaler` of them; the steps between exchange 1-bit gradients. Afterwards each
    rank steps alone, and they synchronise at one bit, at an interval that doubles every
    `local_step_scaler` steps up to `local_step_clipper`. Call `synchronize()` before evaluating.
    """

    _KIND = "ZeroOneAdam"
    _SCHEDULE = ("var_freeze_step", "var_update_scaler", "local_step_scaler", "local_step_clipper")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float | None = None,
        amsgrad: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.var_freeze_step, self.var_update_scaler = var_freeze_step, var_update_scaler
        self.local_step_scaler, self.local_step_clipper = local_step_scaler, local_step_clipper
        for name in self._SCHEDULE:
            check_count(name, getattr(self, name))
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, {**defaults, **flags, "amsgrad": amsgrad}, max_grad_norm, group)

    @torch.no_grad()
    def synchronize(self) -> None:
        """Replace each rank's local steps with their compressed mean, if there have been any."""
        for slot in self._apart():
            _notice_writes(slot)
        self._rejoin()

    def _apart(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.state.get("local_steps")]

    def _rejoin(self) -> None:
        if not (slots := self._apart()):
            return
        written = bytes(slot.state.pop("written", False) for slot in slots)
        everyone = self._backend.gather_bytes(written, slots[0].param.device)
        for slot, *anywhere in zip(slots, *everyone, strict=True):
            if any(anywhere):  # one bit could not carry what the user has written
                self._backend.exact_mean(slot.momentum)
                self._backend.exact_mean(slot.work.copy_(slot.weight()))
                slot.publish(slot.weight().copy_(slot.work))
                slot.state["local_steps"] = 0
        if not (slots := self._apart()):
            return
        for slot in slots:  # as a mean momentum, so that groups with unlike rates share a scale
            torch.div(slot.state["travel"], slot.state["lr_sum"] or 1, out=slot.work)
        self._exchange(slots)
        for slot in slots:
            state, mean = slot.state, slot.momentum.copy_(slot.work)
            slot.publish(torch.sub(state["anchor"], mean, alpha=state["lr_sum"], out=slot.weight()))
            state["local_steps"] = 0

    def _is_exact(self, step: int) -> bool:
        remaining, interval = step, 1
        while remaining > self.var_update_scaler * interval:
            remaining, interval = remaining - self.var_update_scaler * interval, 2 * interval
        return step <= self.var_freeze_step and remaining % interval == 0

    def _compressed_step(self, slots: list[Slot], factor: float) -> None:
        local_step = self._steps - self.var_freeze_step
        if local_step < 1:
            self._share_gradients(slots, factor)
            return
        if local_step == 1:
            self._errors = None  # they were errors in gradients, and now are in momentum
        doublings = min((local_step - 1) // self.local_step_scaler, 62)
        interval = min(2**doublings, self.local_step_clipper)
        if interval == 1:  # then a local step and its synchronisation are 1-bit Adam's step
            self.synchronize()
            super()._compressed_step(slots, factor)
            return
        for slot in self._apart():
            _notice_writes(slot)
        for slot in slots:
            _step_alone(slot, factor)
        if max(slot.state["local_steps"] for slot in slots) >= interval:
            self._rejoin()

    def _share_gradients(self, slots: list[Slot], factor: float) -> None:
        self.synchronize()
        for slot in slots:
            slot.load_scaled_gradient(factor)
        self._exchange(slots)
        for slot in slots:
            slot.advance_momentum()
            slot.descend()


def _notice_writes(slot: Slot) -> None:
    state, weight = slot.state, slot.weight()
    if not torch.equal(weight, torch.sub(state["anchor"], state["travel"], out=slot.work)):
        state["anchor"].copy_(weight)
        state["travel"].zero_()
        state["written"] = True


def _step_alone(slot: Slot, factor: float) -> None:
    """The weight is `anchor`, the last shared one as decayed since, less this rank's `travel`."""
    state, weight, lr = slot.state, slot.weight(), float(slot.group["lr"])
    if "anchor" not in state:
        state.update(anchor=torch.empty_like(slot.work), travel=torch.empty_like(slot.work))
    if not state.get("local_steps"):
        state["anchor"].copy_(weight)
        state["travel"].zero_()
        state.update(local_steps=0, lr_sum=0.0)
    if slot.group["weight_decay"]:
        state["anchor"].mul_(1 - lr * slot.group["weight_decay"])
    rate = lr * slot.unbias(0, state["step"])
    slot.load_scaled_gradient(factor)
    slot.advance_momentum()
    state["travel"].add_(slot.momentum, alpha=rate)
    state.update(local_steps=state["local_steps"] + 1, lr_sum=state["lr_sum"] + rate)
    slot.publish(torch.sub(state["anchor"], state["travel"], out=weight))
