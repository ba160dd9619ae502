"""Forward passes: weights are whole inside a module's call, and real parameters outside it.

FSDP leaves its gathered copies in the modules until backward, and serves only calls of a whole
unit. Here, a call of any module gathers the unit that it lies in.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ds_train import _hooks, _internals
from ds_train._internals.fsdp import Unit, base_of
from ds_train._process_group import extremes
from ds_train._zero import buffer_sync
from ds_train._zero.sharded.communication import explaining_mismatch
from ds_train._zero.sharded.gradients import Gradients
from ds_train._zero.sharded.guards import Roster


class Passes:
    def __init__(self, units: Sequence[Unit], device: torch.device, checks: bool) -> None:
        """The first unit is the root, and the rest follow from the outside in."""
        self._units, self._root, self._device = units, units[0], device
        self._gradients = Gradients(units, device, checks)
        self._roster = Roster(units, self._gradients.watch_real_parameters)
        self._outermost: Unit | None = None
        self._buffers_due = False
        self._is_stage_2 = not any(unit.frees_after_forward for unit in units)
        self._kept = False  # an evaluation has left its copies for the next pass
        owners = {module: unit for unit in units for module in unit.module.modules()}
        self._parts = {
            module: unit
            for module, unit in owners.items()
            if module is not unit.module and next(module.parameters(), None) is not None
        }
        for unit in units:
            self._hook(unit.module, unit)
        self._part_hooks = self._hook_parts()

    def settle(self, keep: Collection[Unit] = ()) -> None:
        """Free what is gathered, and raise if the model is not fit to be stepped or stored."""
        self._release(keep=keep)
        self._gradients.raise_failure()
        self._roster.check()

    def before_update(self) -> None:
        self.settle()
        self._gradients.count_step()

    def as_one_pass(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """For `generate`: what stays gathered through one pass then stays for all its tokens."""

        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._outermost is not None:
                return method(*args, **kwargs)
            self._enter(self._root, method, (), {})
            try:
                with self._without_part_hooks():
                    output = method(*args, **kwargs)
            except BaseException:
                self._release()
                raise
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(_in_graph(output))):
                return self._leave(self._root, output)

        return run

    def _hook(self, module: nn.Module, unit: Unit) -> list[RemovableHandle]:
        is_risky_part = module is not unit.module and unit.frees_after_forward

        # Inside a unit these do next to nothing, and torch.compile traces through them.
        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if unit.caller is None or unit.caller is module:
                return self._enter(unit, module, args, kwargs)
            return None

        def after(module: nn.Module, args: Any, output: Any) -> Any:
            if unit.caller is module:
                return self._leave(unit, output)
            if is_risky_part and not torch.compiler.is_compiling():
                self._watch(unit, output)  # it may reach the loss by a side door, as routers' do
            return None

        if module is not unit.module:  # a fused forward that uses its weights is inside the unit
            vars(before)["may_be_skipped"] = vars(after)["may_be_skipped"] = True
        return [
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
            module.register_forward_hook(after, always_call=True),
        ]

    def _hook_parts(self) -> list[RemovableHandle]:
        return [handle for item in self._parts.items() for handle in self._hook(*item)]

    @contextlib.contextmanager
    def _without_part_hooks(self) -> Iterator[None]:
        """Decoding calls many small modules, so their hooks would show in its speed."""
        for handle in self._part_hooks:
            handle.remove()
        try:
            yield
        finally:
            self._part_hooks = self._hook_parts()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, unit: Unit, caller: object, args: Any, kwargs: Any) -> Any:
        in_backward = _internals.current_backward() != _hooks.NO_BACKWARD
        # A unit that is entered twice was interrupted, with no chance to leave.
        is_outermost = not in_backward and (self._outermost is None or unit.caller is not None)
        if is_outermost:
            self.settle(keep=self._up_to_date() if self._kept else ())
            self._synchronize_buffers()
            self._outermost = unit
        unit.caller, unit.error_before = caller, sys.exception()
        return unit.before_forward(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, unit: Unit, output: Any) -> Any:
        unit.caller = None
        failed, unit.error_before = sys.exception() is not unit.error_before, None
        if not failed:
            output = _without_views(output)
            self._watch(unit, output)
            output = unit.after_forward(output)
        if unit is self._outermost:
            self._finish(failed)
        return output

    def _finish(self, failed: bool) -> None:
        self._outermost = None
        if torch.is_grad_enabled() and not failed:
            for unit in self._units:
                unit.show(gathered=False)  # backward will use the copies, so they stay allocated
        else:
            keeps = self._is_stage_2 and not failed
            self._release(failed, keep=self._units if keeps else ())
            self._kept = keeps
        if not failed and not (torch.is_grad_enabled() and self._root.module.training):
            self._gradients.check_forward()  # no backward pass is coming that would check

    def _watch(self, unit: Unit, output: Any) -> None:
        if torch.is_grad_enabled():
            for tensor in _in_graph(output):
                tensor.register_hook(self._gradients.hook_for(unit))

    def _up_to_date(self) -> list[Unit]:
        """Values are compared, because an edit through `.data` leaves no other trace."""
        with explaining_mismatch():
            flags, _ = extremes([int(unit.is_up_to_date()) for unit in self._units], self._device)
        return list(itertools.compress(self._units, flags))

    def _release(self, failed: bool = False, keep: Collection[Unit] = ()) -> None:
        failed |= self._outermost is not None
        if self._gradients.running:
            self._gradients.abandon()
        self._outermost, self._kept = None, False
        for unit in self._units:
            unit.reset(keep=unit in keep)
        if failed or not self._gradients.awaited:
            self._root.forget_passes()

    def _synchronize_buffers(self) -> None:
        """Rank 0's buffers hold for all, after every pass that may have changed them."""
        due, self._buffers_due = self._buffers_due, torch.is_grad_enabled()
        if due and (self._gradients.checks or buffer_sync.persistent(self._root.module)):
            with explaining_mismatch():
                buffer_sync.synchronize(self._root.module, self._device)


def _in_graph(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.grad_fn is not None else []
    if dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    elif isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in _in_graph(item)]
    return []


def _without_views(output: Any) -> Any:
    """An in-place operation on a view would drop its hooks, and a parameter is soon freed."""

    def is_borrowed(leaf: object) -> bool:
        if not isinstance(leaf, Tensor):
            return False
        base = base_of(leaf)
        if base is None:
            return isinstance(leaf, nn.Parameter)
        return leaf.requires_grad or isinstance(base, nn.Parameter)

    if not any(map(is_borrowed, _internals.pytree.tree_leaves(output))):
        return output
    return _internals.pytree.tree_map_only(
        Tensor, lambda t: t.clone() if is_borrowed(t) else t, output
    )
