"""What every fused optimizer shares: masters, clipping, skipping, shards, offload, state dicts."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from ds_accel.optim import _sharding, _state
from ds_accel.optim._batch import Active
from ds_accel.optim._clipping import Clipping
from ds_accel.optim._internals import step_is_watched
from ds_accel.optim._planner import Planner
from ds_accel.optim._rule import Offload, UpdateRule
from ds_accel.optim._step import Squares, check_scaling, run_step

# torch wraps these two in a decorator that imports its compiler, which takes seconds.
_add_param_group = inspect.unwrap(Optimizer.add_param_group)
_zero_grad = inspect.unwrap(Optimizer.zero_grad)
_grad_of = attrgetter("grad")


class FusedOptimizer(Clipping, Optimizer):
    """A subclass gives `config_of` and `rules_for`.

    `max_grad_norm` clips the global norm of all groups' gradients. With that or a `GradScaler`, a
    non-finite gradient skips the step: see `step_skipped`. Gradients are never written.
    """

    _step_supports_amp_scaling = True  # GradScaler then leaves unscaling and skipping to us
    _spreads: dict[_sharding.Spread, torch.device]
    _spreads_cover: int  # how many parameters
    _partition: tuple[Any, torch.device] | None = None

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], max_grad_norm: float | None = None
    ) -> None:
        self._set_up(max_grad_norm)
        Optimizer.__init__(self, params, defaults)

    def config_of(self, group: dict[str, Any]) -> Any:
        """A group's settings as its kernels take them. It raises if one is not valid."""
        raise NotImplementedError

    def rules_for(self, params: Sequence[Tensor], group: dict[str, Any]) -> list[UpdateRule]:
        """The rule for each of these parameters of a group. It is asked at every step."""
        raise NotImplementedError

    def offload_kernel(self) -> Offload | None:
        """For subclasses: with an answer, state lives on the host and that kernel does the step."""
        return None

    def rule_for(self, param: Tensor, group: dict[str, Any]) -> UpdateRule:
        """For checkpoints, which learn from it how this parameter's state is laid out."""
        return self.rules_for([param], group)[0]

    def state_device(self, param: Tensor) -> torch.device:
        return self._planner.home(param)

    def share_norm(self, group: Any, device: torch.device) -> None:
        """Declare that each rank of a process group steps different parameters of one model.

        The norm, and so clipping and skipping, then covers them all. `device` is one that the
        group can reduce on. DTensors need no such call: they say how they are sharded.
        """
        self._partition = group, device

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._checked_config({**self.defaults, **param_group})
        _add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` with this. Its profiler range alone is a tenth of a small step."""
        watched = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_watched = torch.compiler.is_compiling() or step_is_watched(self)
            return (watched if is_watched else func)(self, *args, **kwargs)

        return step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if torch.compiler.is_compiling():  # raw pointers cannot be traced
            return torch.compiler.disable(self._step)(closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        try:
            check_scaling(self.max_grad_norm, grad_scale)
            with torch.no_grad():
                groups = list(map(self._active, self.param_groups))
                launches = self._planner.plan(groups, self.state)
                self._outcome = run_step(
                    launches, self.max_grad_norm, grad_scale, found_inf, self._sum_over_ranks
                )
        except BaseException:
            # GradScaler clears these only on success, and would multiply its next scale by this.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    def _active(self, group: dict[str, Any]) -> Active:
        config, params = self._checked_config(group), group["params"]
        grads = list(map(_grad_of, params))
        positions: Sequence[int] = range(len(params))
        if NoneType in map(type, grads):
            positions = list(compress(positions, map(is_not, grads, repeat(None))))
            params, grads = [params[i] for i in positions], [grads[i] for i in positions]
        if _sharding.any_dtensor(params):
            grads = list(map(_sharding.local_gradient, grads, params))
        states: list[Any]
        if len(params) == len(self.state) and all(map(is_, params, self.state)):
            states = list(self.state.values())
        elif 2 * len(params) > len(self.state):  # a tensor's hash runs in Python, and `id` does not
            by_id = dict(zip(map(id, self.state), self.state.values(), strict=True))
            states = list(map(by_id.get, map(id, params), repeat({})))
        else:
            states = list(map(self.state.get, params, repeat({})))
        rules = self.rules_for(params, group)
        if not isinstance(rules, list) or len(rules) != len(params):
            raise TypeError("rules_for() must return a list with a rule for each parameter")
        return Active(config, positions, rules, params, grads, states)

    def _checked_config(self, group: dict[str, Any]) -> Any:
        if group.get("differentiable"):
            raise ValueError("a fused step is not differentiable; use torch's optimizer for that")
        if group.get("max_grad_norm") is not None:
            raise ValueError(
                "max_grad_norm spans all groups: give it to the optimizer, not to a group"
            )
        return self.config_of(group)

    def _sum_over_ranks(self, squares: Squares) -> Tensor:
        # From all parameters, since ranks may differ in which have gradients.
        count = sum(len(group["params"]) for group in self.param_groups)
        if count != self._spreads_cover or any(where not in self._spreads for where, _ in squares):
            params = [param for group in self.param_groups for param in group["params"]]
            self._spreads = {_sharding.spread_of(param): param.device for param in params}
            self._spreads_cover = count
        return _sharding.add_up_over_ranks(squares, self._spreads, self._partition)

    def state_dict(self) -> StateDict:
        def mark_sharded_blocks(_: Optimizer, saved: StateDict) -> None:
            state = saved["state"]
            for theirs, group in zip(saved["param_groups"], self.param_groups, strict=True):
                params = group["params"]
                rows = zip(theirs["params"], params, self.rules_for(params, group), strict=True)
                for key, param, rule in rows if _sharding.any_dtensor(params) else ():
                    if key in state and rule.alignment > 1:
                        state[key] = _state.for_saving(rule, param, state[key])

        with self.register_state_dict_post_hook(mark_sharded_blocks, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Bad state raises before anything changes. Good state keeps its precision."""
        ours: dict[Tensor, _state.Values] = {}

        # torch would round the state to each parameter's dtype, so it is carried past torch:
        # taken out after the user's pre-hooks, and put in before their post-hooks.
        def take_out(_: Optimizer, saved: StateDict) -> StateDict:
            remaining = dict(saved["state"])
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return saved  # torch raises, naming the mismatch
            for theirs, group in zip(groups, self.param_groups, strict=True):
                self._checked_config(theirs)
                rules = self.rules_for(group["params"], theirs)
                for key, param, rule in zip(theirs["params"], group["params"], rules, strict=True):
                    if key in remaining:
                        current, home = self.state.get(param, {}), self._planner.home(param)
                        ours[param] = _state.loaded(
                            rule, param, remaining.pop(key), current, f"parameter {key}", home
                        )
            changes = [(state, self.state.get(param, {})) for param, state in ours.items()]
            _state.adopt(changes, self._planner.counters)
            return {**saved, "state": remaining}

        with (
            torch.inference_mode(False),  # state made in that mode could not be updated
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(ours), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        counters = self._planner.counters if "_planner" in vars(self) else _state.VersionCounters()
        self._set_up(self.max_grad_norm)
        self._planner.counters = counters  # loading a state dict passes through here

    def _set_up(self, max_grad_norm: float | None) -> None:
        self.max_grad_norm = max_grad_norm
        self._planner = Planner(self.offload_kernel(), "parameter {1} of group {0}")
        self._outcome = None
        self._spreads, self._spreads_cover = {}, 0
