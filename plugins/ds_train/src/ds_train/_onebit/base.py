"""The step that the 1-bit optimizers share: agree, then exchange one flat buffer."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from ds_accel import DsAccelError
from ds_accel.distributed import broadcast, require_agreement
from ds_accel.optim import Clipping
from ds_train import _hooks
from ds_train._onebit import checks, state_dicts, waking
from ds_train._onebit.backend import CompressedBackend
from ds_train._onebit.entries import CompressedEntries
from ds_train._onebit.idle import Idle
from ds_train._onebit.slot import Slot

_HEADER = struct.Struct("<fI?")  # gradient norm, step number, whether a dormant element wakes
_SPARSE = -1.0  # in place of a norm


class CompressedOptimizer(Clipping, Optimizer):
    """Every rank of the group makes the same calls. All start from its first rank's weights."""

    _KIND: str
    _SCHEDULE: tuple[str, ...]  # the attributes that decide when ranks talk
    _step_supports_amp_scaling = True  # or GradScaler would skip on one rank and strand the rest

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.max_grad_norm = max_grad_norm
        checks.refuse_partitioning()
        self._steps = 0
        self._slots: dict[int, Slot] = {}
        self._errors: tuple[Tensor, Tensor] | None = None
        self._adopted: list[Tensor] = []
        self._ddp_ruled_out = False
        super().__init__(params, defaults)
        self._backend = CompressedBackend(group)
        self._adopt(self._params())
        _hooks.drifting[self] = None

    @property
    def state_kind(self) -> str:
        return self._KIND

    @property
    def bytes_sent(self) -> int:
        """By this rank in steps since construction, counting an exact step as a ring does."""
        return self._backend.bytes_sent

    def synchronize(self) -> None:
        """Bring the ranks' weights together, before evaluating or saving. Every rank calls it."""

    def checkpoint_entries(self, names: dict[Tensor, str]) -> CompressedEntries:
        return CompressedEntries(self, names)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            checks.check_group(self.param_groups[-1])
            checks.check_params(self._params())
            if hasattr(self, "_backend"):
                self._adopt(self.param_groups[-1]["params"])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def state_dict(self) -> StateDict:
        """This rank's: the error buffers differ between ranks."""
        return {**super().state_dict(), state_dicts.KEY: state_dicts.describe(self)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        state_dicts.load(self, state_dict, super().load_state_dict)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a 1-bit optimizer belongs to its process group; save its state_dict()")

    # For subclasses

    def _is_exact(self, step: int) -> bool:
        """Whether this step averages whole gradients, and so refreshes the variance."""
        raise NotImplementedError

    def _exact_step(self, slot: Slot) -> None:
        slot.descend()

    def _compressed_step(self, slots: list[Slot], factor: float) -> None:
        """`factor` unscales and clips this rank's gradients. By default, exchange the momentum."""
        for slot in slots:
            slot.load_momentum(factor)
        self._exchange(slots)
        for slot in slots:
            self._follow_momentum(slot)

    def _follow_momentum(self, slot: Slot) -> None:
        slot.momentum.copy_(slot.work)
        slot.descend()

    def _exchange(self, slots: list[Slot]) -> None:
        """Average these slots' `work`, compressed."""
        active, spans, dormant, start = set(slots), [], [], 0
        for slot in self._slots.values():
            if slot not in active:
                spans.append(range(start, start + slot.work.numel()))
            elif len(slot.dormant):
                dormant.append(slot.dormant + start)
            start += slot.work.numel()
        self._errors = self._errors or self._backend.error_buffers(self._flat)
        idle = Idle(spans, torch.cat(dormant) if dormant else None)
        if len(self._flat):
            self._backend.average(self._flat, *self._errors, idle)

    # The shared step

    def _step(self) -> None:
        params = self._params()
        checks.refuse_swapped(params, self._adopted)
        for group in self.param_groups:
            checks.check_group(group)
        exact = self._is_exact(self._steps + 1)
        scale = getattr(self, "grad_scale", None)
        factor = 1.0 if scale is None else 1 / float(scale)
        norm = _norm([param.grad for param in params if param.grad is not None]) * factor
        finite, wakes, present = self._agree(params, norm, exact)
        clipping = self._clip(norm if finite else math.nan)
        if self.step_skipped or not present:
            return
        self._lay_out(present)
        active = {index: self._slots[index] for index in present}
        self._steps += 1
        for slot in active.values():
            slot.state["step"] += 1
        if exact:
            self._average_exactly(list(active.values()), factor)
            return
        factor *= clipping
        for slot in active.values():
            slot.follow_settings()
        if wakes:
            waking.wake(active, factor, self._backend)
        self._compressed_step(list(active.values()), factor)

    def _average_exactly(self, slots: list[Slot], factor: float) -> None:
        self.synchronize()
        for slot in set(self._slots.values()) - set(slots):
            slot.work.zero_()
        for slot in slots:
            slot.load_gradient(factor)
        self._backend.exact_mean(self._flat)
        if (clipping := self._clip(_norm([slot.work for slot in slots]))) < 1:
            self._flat.mul_(clipping)
        for slot in slots:
            slot.update_moments()
            self._exact_step(slot)

    def _agree(
        self, params: list[Tensor], norm: float, exact: bool
    ) -> tuple[bool, bool, list[int]]:
        """Over all ranks: all is finite, something wakes, and which parameters have a gradient."""
        self._refresh_groups()
        mine = [index for index, param in enumerate(params) if param.grad is not None]
        wakes = (
            not exact
            and norm >= 0
            and (any(index not in self._slots for index in mine) or waking.any_waking(self._slots))
        )
        if norm > torch.finfo(torch.float32).max ** 0.5:  # its square would spoil the variance
            norm = math.inf
        flags = sum(1 << index for index in mine).to_bytes(len(params) // 8 + 1, "little")
        header = _HEADER.pack(max(norm, _SPARSE), self._steps % 2**32, wakes)
        messages = self._backend.gather_bytes(header + flags, params[0].device)
        norms, steps, wakings = zip(*map(_HEADER.unpack_from, messages), strict=True)
        if any(norm < 0 for norm in norms):
            raise TypeError("a gradient is sparse; 1-bit optimizers need dense ones")
        if len(set(steps)) > 1:
            raise DsAccelError(f"the ranks are at steps {steps}; load state on every rank")
        if len(norms) > 1 and len(set(norms)) == 1 and norms[0] and not self._ddp_ruled_out:
            checks.refuse_ddp(params)
            self._ddp_ruled_out = True
        anywhere = 0
        for message in messages:
            anywhere |= int.from_bytes(message[_HEADER.size :], "little")
        present = [index for index in range(len(params)) if anywhere >> index & 1]
        return all(map(math.isfinite, norms)), any(wakings), present

    def _lay_out(self, present: Sequence[int]) -> None:
        """The buffer holds each parameter that has ever had a gradient."""
        if all(index in self._slots for index in present):
            return
        params = self._params()
        chosen = sorted({*self._slots, *present})
        sizes = [params[index].numel() for index in chosen]
        self._flat = torch.zeros(sum(sizes), dtype=torch.float32, device=params[0].device)
        self._errors = None
        self._slots = {}
        for index, work in zip(chosen, self._flat.split(sizes), strict=True):
            param = params[index]
            state = self.state[param] = self.state.get(param) or Slot.new_state(param)
            self._slots[index] = Slot(param, state, work.view(param.shape))
        self._refresh_groups()

    def _refresh_groups(self) -> None:
        owners = [group for group in self.param_groups for _ in group["params"]]
        for index, slot in self._slots.items():
            slot.group = owners[index]

    def _clip(self, norm: float) -> float:
        return self.clip_factor(torch.tensor(norm, dtype=torch.float64, device="cpu").square())

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _adopt(self, params: Sequence[Tensor]) -> None:
        group = self._backend.group
        facts = [self._KIND, *(f"{name}={getattr(self, name)}" for name in self._SCHEDULE)]
        require_agreement(
            [*facts, *(f"{p.dtype} of shape {tuple(p.shape)}" for p in params)], group
        )
        for param in params:
            broadcast(param, group=group)
        torch.autograd.graph.increment_version(params)
        self._adopted += params


def _norm(tensors: list[Tensor]) -> float:
    if any(tensor.layout != torch.strided for tensor in tensors):
        return _SPARSE
    if not tensors:
        return 0.0
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]
    return math.hypot(*torch.stack(norms).tolist())
