"""Turning an optimizer's groups into checked plans, and reusing them from step to step."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from itertools import repeat
from types import NoneType
from typing import Any

from torch import Tensor

from ds_accel.ops._adam_contract import AdamConfig, Offload
from ds_accel.ops._adam_plan import AdamPlan
from ds_accel.ops._adam_step import PlannedGroup
from ds_accel.ops._adam_validation import validate_parameter
from ds_accel.ops._layout import check_disjoint
from ds_accel.optim import _sharding, _state
from ds_accel.optim._state import State

Group = dict[str, Any]


class Planner:
    def __init__(self, offload: Offload | None) -> None:
        self._offload = offload
        self.host_state = offload is not None
        self._plans: dict[int, AdamPlan] = {}

    def plan(
        self, groups: Sequence[Group], state: MutableMapping[Tensor, State]
    ) -> list[PlannedGroup]:
        """Creates whatever state is missing, but only once every group has proved valid."""
        fresh: dict[Tensor, State] = {}
        planned = [self._plan_group(i, group, state, fresh) for i, group in enumerate(groups)]
        if fresh and len(groups) > 1:
            check_disjoint(
                (param, f"a parameter of group {index}")
                for index, group in enumerate(planned)
                for param in group.tensors.params
            )
        self._plans = {index: group.plan for index, group in enumerate(planned)}
        for param, completed in fresh.items():
            state[param].clear()
            state[param].update(completed)
        return planned

    def _plan_group(
        self,
        index: int,
        group: Group,
        state: MutableMapping[Tensor, State],
        fresh: dict[Tensor, State],
    ) -> PlannedGroup:
        config, amsgrad, params = config_of(group), group["amsgrad"], group["params"]
        grads = [param.grad for param in params]
        states: list[State] = list(map(state.get, params, repeat({})))
        positions: Sequence[int] = range(len(params))
        idle: set[int] = set()
        if NoneType in map(type, grads):
            # A parameter that only sits this step out stays in the plan, standing in for its own
            # gradient. Otherwise a mixture of experts would need a new plan at every step.
            positions = [i for i in positions if grads[i] is not None or states[i]]
            params, grads = [params[i] for i in positions], [grads[i] for i in positions]
            states = [states[i] for i in positions]
            idle = {i for i, grad in enumerate(grads) if grad is None}
            for i in idle:
                grads[i] = params[i].detach()
        try:
            tensors = _sharding.shards_of(_state.gather(params, grads, states, amsgrad))
            if index in self._plans and self._plans[index].fits(tensors):
                return PlannedGroup(self._plans[index], tensors, config, idle)
        except KeyError:
            pass  # a parameter's first step

        names = [f"parameter {position} of group {index}" for position in positions]
        completed = {}
        for param, grad, current, name in zip(params, grads, states, names, strict=True):
            validate_parameter(_sharding.local(param), _sharding.local(grad), name)
            completed[param] = _state.completed(param, current, amsgrad, self.host_state)
        _state.share_version_counter(completed, state)
        fresh.update(completed)
        tensors = _state.gather(params, grads, [completed[param] for param in params], amsgrad)
        tensors = _sharding.shards_of(tensors)
        plan = AdamPlan(tensors, names, list(map(_sharding.spread_of, params)), self._offload)
        return PlannedGroup(plan, tensors, config, idle)


def config_of(group: Group) -> AdamConfig:
    if group.get("differentiable"):
        raise ValueError("a fused step is not differentiable; use torch.optim.Adam for that")
    if group.get("max_grad_norm") is not None:
        raise ValueError("max_grad_norm spans all groups: give it to the optimizer, not to a group")
    missing = [key for key in ("lr", "betas", "eps", "weight_decay") if key not in group]
    if missing:
        raise ValueError(f"the parameter group has no {', '.join(missing)}; is it Adam's?")
    lr = group["lr"]
    if not isinstance(lr, Tensor) or (lr.is_cpu and lr.numel() == 1):
        lr = float(lr)
    beta1, beta2 = group["betas"]
    return AdamConfig(
        lr=lr,
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        decoupled=bool(group.get("decoupled_weight_decay")),
        maximize=bool(group.get("maximize")),
    )
