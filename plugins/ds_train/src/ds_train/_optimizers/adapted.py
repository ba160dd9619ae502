"""Any torch optimizer, given what ours have: master weights, clipping, skipping and shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from ds_accel.distributed import broadcast
from ds_accel.optim import Clipping, FusedOptimizer, UpdateRule, repair_master
from ds_accel.tensors import local_shard
from ds_train._inspection import (
    Groups,
    is_elementwise,
    kind_of,
    needs_closure,
    share_state,
    standing_in,
    wide,
    with_inner,
)
from ds_train._process_group import position

_MASTER = "master"


class AdaptedOptimizer(Clipping, Optimizer):
    """Its groups and state are those of the optimizers in `parts`.

    At stages 2 and 3, elementwise optimizers step each rank's shard. The others need a matrix
    whole, so as at stage 1, each parameter has an owner: a rank that steps it and keeps its state.
    """

    def __init__(
        self,
        parts: list[Optimizer],
        make: Callable[[Groups], list[Optimizer]],
        stage: int,
        max_grad_norm: float | None,
    ) -> None:
        self.parts: list[Optimizer] = []
        self.max_grad_norm = max_grad_norm
        self.steps_shards = stage >= 2 and is_elementwise(parts)
        self._make, self._has_owners = make, stage >= 1 and not self.steps_shards
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * position()[1]
        super().__init__([{"params": []}], {})
        self.parts = parts
        self._adopt()

    # What checkpoints ask

    keeps_masters_apart = True  # the parts see float32 stand-ins, and encode state as they step

    @property
    def state_kind(self) -> str:
        return kind_of(self.parts)

    def holds(self, param: Tensor) -> bool:
        """Whether this rank has state for the parameter."""
        return self._owners.get(param, position()[0]) == position()[0]

    def holds_whole(self, param: Tensor) -> bool:
        return not self.steps_shards

    def rule_for(self, param: Tensor, group: dict[str, Any]) -> UpdateRule | None:
        for part in self.parts:
            members = (member for own in part.param_groups for member in own["params"])
            if isinstance(part, FusedOptimizer) and any(param is member for member in members):
                return part.rule_for(param, group)
        return None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.parts) == 1:
            self.parts[0].add_param_group(param_group)
        elif self.parts:  # only the factory knows which kind suits these parameters
            super().add_param_group(dict(param_group, params=(params := _listed(param_group))))
            self.param_groups.pop()  # that was for torch's checks
            self.parts += self._make([{**param_group, "params": params}])
        if self.parts:
            self._adopt()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if needs_closure(self.parts[0]):
            return self.parts[0].step(closure and _averaged(closure))  # type: ignore[arg-type]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            params = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
            if self._clip(params):
                self._update(params)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the state to each parameter's dtype, and replace the groups."""
        groups, state = self.param_groups, self.state
        super().load_state_dict(state_dict)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        params = [param for group in groups for param in group["params"]]
        for key, param in zip(keys, params, strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if isinstance(saved, Tensor):
                    device = self.state[param][name].device
                    self.state[param][name] = saved.to(device, wide(saved.dtype), copy=True)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        state.clear()
        state.update(self.state)
        self.param_groups, self.state = groups, state

    def __getstate__(self) -> dict[str, Any]:
        private = ("_make", "_has_owners", "_owners", "_loads")
        public = ("parts", "max_grad_norm", "steps_shards")
        return {**super().__getstate__(), **{key: vars(self)[key] for key in (*private, *public)}}

    def _adopt(self) -> None:
        """Take in the parameters that are new, with any state that the parts made at once."""
        known = {param for group in self.param_groups for param in group["params"]}
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        for part in reversed(with_inner(self.parts)):  # schedulers look for "betas" there
            self.defaults.update(getattr(part, "defaults", {}))
        share_state(self.parts, self.state)
        new = [p for group in self.param_groups for p in group["params"] if p not in known]
        for param in sorted(new, key=lambda param: -param.numel()):
            if self._has_owners:
                self._owners[param] = owner = self._loads.index(min(self._loads))
                self._loads[owner] += param.numel()
            state = self.state.pop(param, {})
            for key, value in state.items():
                if isinstance(value, Tensor):
                    state[key] = (_whole(value) if self._has_owners else value).to(
                        wide(value.dtype)
                    )
            if state and self.holds(param):
                self.state[param] = state

    def _clip(self, params: list[Tensor]) -> bool:
        """Whether to go on with the step."""
        if self.max_grad_norm is None or not params:
            return bool(self.clip_factor(None))
        grads: list[Any] = [param.grad for param in params]
        values = [
            grad.coalesce().values() if grad.is_sparse else local_shard(grad) for grad in grads
        ]
        norms = [torch.linalg.vector_norm(part, dtype=wide(part.dtype)) for part in values]
        squares = torch.stack(norms).square().sum()
        if isinstance(grads[0], DTensor):
            dist.all_reduce(squares)
        if (factor := self.clip_factor(squares)) < 1:
            for grad in grads:
                local_shard(grad).mul_(factor)
        return not self.step_skipped

    def _update(self, params: list[Tensor]) -> None:
        view = local_shard if self.steps_shards else _whole
        stand_ins: dict[Tensor, Tensor] = {}
        for param in params:
            weight, grad = view(param), view(param.grad)  # all ranks take part in a gather
            if self.holds(param):
                stand_ins[param] = self._stand_in(param, weight, grad)
        try:
            with standing_in(self.parts, self.state, stand_ins):
                for part in self.parts:
                    part.step()
        finally:
            for param, stand_in in stand_ins.items():
                self._put_away(param, stand_in)
        for param in params:
            self._write(param, stand_ins.pop(param, None))

    def _stand_in(self, param: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        state = self.state.get(param, {})
        state.update({key: local_shard(value) for key, value in state.items()})
        master = state.pop(_MASTER, None)  # optimizers take a state that is not empty as started
        if wide(param.dtype) != param.dtype:
            weight = weight.float() if master is None else repair_master(master, weight)
            grad = grad.float()
        if weight is not param:
            weight = weight.detach().requires_grad_()
            weight.grad = grad
        return weight

    def _put_away(self, param: Any, stand_in: Tensor) -> None:
        if stand_in is not param:
            stand_in.grad = None
        if stand_in.dtype != param.dtype:
            self.state[param][_MASTER] = stand_in.detach()
        state = self.state.get(param, {}) if self.steps_shards else {}
        for key, value in state.items():
            if type(value) is Tensor and value.ndim:
                state[key] = DTensor.from_local(
                    value,
                    param.device_mesh,
                    param.placements,
                    shape=param.shape,
                    stride=param.stride(),
                )

    def _write(self, param: Any, stand_in: Tensor | None) -> None:
        if self._has_owners and isinstance(param, DTensor):
            whole = torch.empty(param.shape, dtype=param.dtype, device=param.device)
            if stand_in is not None:
                whole.copy_(stand_in)
            broadcast(whole, self._owners[param])
            mesh, placements = param.device_mesh, param.placements
            local_shard(param).copy_(
                local_shard(distribute_tensor(whole, mesh, placements, src_data_rank=None))
            )
            return
        if stand_in is not None and stand_in.dtype != param.dtype:
            local_shard(param).copy_(stand_in)
        if self._has_owners:
            broadcast(param, self._owners[param])


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _listed(group: dict[str, Any]) -> list[Tensor]:
    params: Tensor | Iterable[Tensor] = group["params"]
    return [params] if isinstance(params, Tensor) else list(params)


def _averaged(closure: Callable[[], Any]) -> Callable[[], Tensor]:
    """A search decides by the loss, and ranks must decide alike."""

    def run() -> Tensor:
        loss = torch.as_tensor(closure()).detach().clone()
        if position()[1] > 1:
            dist.all_reduce(loss.div_(position()[1]))
        return loss

    return run
