"""Drop-in Adam and AdamW over the `adam` op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from ds_accel.ops._adam_contract import Offload
from ds_accel.ops._adam_step import AdamOutcome, check_max_grad_norm, run_step
from ds_accel.optim import _state
from ds_accel.optim._planner import Planner, config_of
from ds_accel.optim._sharding import global_sum_squares

# torch wraps these two in a decorator that imports its compiler, which takes seconds.
_add_param_group = inspect.unwrap(Optimizer.add_param_group)
_zero_grad = inspect.unwrap(Optimizer.zero_grad)


class FusedAdam(torch.optim.Adam):
    """`torch.optim.Adam` on a fused kernel, with its arguments, defaults and state dicts.

    16-bit parameters get float32 master weights and moments. `max_grad_norm` clips the global norm
    of all groups' gradients. With that or a `GradScaler`, a non-finite gradient skips the step:
    see `step_skipped`. Gradients are never written. `foreach` and `fused` choose among torch's
    implementations, so here they have no effect.
    """

    _step_supports_amp_scaling = True  # GradScaler then leaves unscaling and skipping to us
    _outcome: AdamOutcome | None
    _partition: tuple[Any, torch.device] | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        check_max_grad_norm(max_grad_norm)
        self.max_grad_norm = max_grad_norm
        self._forget_steps()
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, if it measured one."""
        return None if self._outcome is None else self._outcome.grad_norm

    @property
    def step_skipped(self) -> bool:
        """Whether a non-finite gradient skipped the last step. Reading it waits for the device."""
        return self._outcome is not None and bool(self._outcome.skipped)

    def share_norm(self, group: Any, device: torch.device) -> None:
        """Declare that each rank of a process group steps different parameters of one model.

        The norm, and so clipping and skipping, then covers them all. `device` is one that the
        group can reduce on. DTensors need no such call: they say how they are sharded.
        """
        self._partition = group, device

    def offload_kernel(self) -> Offload | None:
        """For subclasses: with an answer, state lives on the host and that kernel does the step."""
        return None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            config_of({**self.defaults, **param_group})
        _add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        _zero_grad(self, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if torch.compiler.is_compiling():  # raw pointers cannot be traced
            return torch.compiler.disable(self._step)(closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                groups = self._planner.plan(self.param_groups, self.state)
                self._outcome = run_step(
                    groups,
                    self.max_grad_norm,
                    getattr(self, "grad_scale", None),
                    getattr(self, "found_inf", None),
                    functools.partial(global_sum_squares, groups, self._partition),
                )
        except BaseException:
            # GradScaler clears these only on success, and would multiply its next scale by this.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load our state or torch's. Bad state raises before anything changes."""
        ours: dict[Tensor, _state.State] = {}

        # torch would round the state to each parameter's dtype, so it is carried past torch:
        # taken out after the user's pre-hooks, and put in before their post-hooks.
        def take_out(_: Optimizer, saved: StateDict) -> StateDict:
            remaining = dict(saved["state"])
            groups = saved["param_groups"]
            if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
                return saved  # torch raises, naming the mismatch
            for theirs, group in zip(groups, self.param_groups, strict=True):
                config_of(theirs)
                for key, param in zip(theirs["params"], group["params"], strict=True):
                    if key in remaining:
                        current = self.state.get(param, {})
                        what = f"parameter {key}"
                        ours[param] = _state.loaded(
                            param, remaining.pop(key), current, what, self._planner.host_state
                        )
            _state.share_version_counter(ours, self.state)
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
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._planner = Planner(self.offload_kernel())
        self._outcome = None


class FusedAdamW(FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW` on a fused kernel. See `FusedAdam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
        )
