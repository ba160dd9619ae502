"""Backward passes in which ranks reach different units and parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.utils.hooks import RemovableHandle

from ds_accel import DsAccelError
from ds_train import _hooks, _internals
from ds_train._internals.fsdp import Unit
from ds_train._process_group import extremes, fingerprint
from ds_train._zero.sharded.communication import DIFFERENT_UNITS, Communication, explaining_mismatch

_AFTER_FORWARD, _BEFORE_BACKWARD, _AFTER_BACKWARD = range(3)


class _Comparison(NamedTuple):
    same_route: bool
    everywhere: list[int]
    somewhere: list[int]


def full_tensor(param: Any, *, grad_placements: Any = None) -> Tensor:
    """A parameter's own. Its gradient is the mean of the ranks', as it is at stage 0.

    With torch's, each rank would keep its own term's gradient for its shard.
    """
    whole = DTensor.full_tensor(param, grad_placements=grad_placements or [Partial()])
    if whole.requires_grad and grad_placements is None:
        whole.register_hook(lambda grad: None if grad is None else grad / dist.get_world_size())
    return whole


class Gradients:
    """With `checks`, ranks compare notes as each backward pass begins and ends."""

    def __init__(self, units: Sequence[Unit], device: torch.device, checks: bool) -> None:
        self._units, self._device = units, device
        self.checks = checks and dist.get_world_size() > 1
        self._communication = Communication(units, device)
        self._fills_gaps = self.checks and units[0].fill_gaps()
        self._nodes = [
            {
                index: _hooks.accumulator(whole)
                for index, whole in enumerate(unit.gathered)
                if whole.is_floating_point() or whole.is_complex()
            }
            for unit in units
        ]
        for number, nodes in enumerate(self._nodes):
            for index, node in nodes.items():
                node.register_prehook(_hooks.weakly(self._accumulate, (number, index)))
        self._handles: list[RemovableHandle] = []
        self._used: set[tuple[int, int]] = set()
        self._put_off: list[Unit] = []
        self._failure: str | None = None
        self._steps = 0
        self.running = self.awaited = False
        self._is_suspect = True  # until a step has gradients, and again after one that has none

    def watch_real_parameters(self) -> None:
        """A penalty on the weights reaches the real parameters without passing through FSDP."""
        for handle in self._handles:
            handle.remove()
        for _, param in self._real():
            vars(param)["full_tensor"] = MethodType(full_tensor, param)
        self._handles = [
            param.register_hook(_hooks.weakly(self._penalize, (number, index)))
            for number, unit in enumerate(self._units)
            for index, param in enumerate(unit.real)
            if self.checks and param.requires_grad
        ]

    def hook_for(self, unit: Unit) -> Callable[[Tensor], None]:
        """For a tensor whose gradient is about to need the unit's weights."""
        self.awaited = True
        return _hooks.weakly(self._reach, self._units.index(unit), self._steps)

    def check_forward(self) -> None:
        if self.checks and not self._compare(_AFTER_FORWARD, []).same_route:
            raise DsAccelError(DIFFERENT_UNITS)

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise DsAccelError(failure)

    def count_step(self) -> None:
        """`backward(inputs=...)` runs no hook, so it looks like a batch that the loop skipped."""
        trained = (param for _, param in self._real() if param.requires_grad)
        has_none = self.awaited and {param.grad is None for param in trained} == {True}
        if has_none and self._is_suspect:
            raise DsAccelError(
                "step() found no gradient after a forward pass; call backward() first, and without "
                "inputs=, which stages 2 and 3 cannot follow"
            )
        self._steps += 1
        self.awaited, self._is_suspect = False, has_none

    def abandon(self) -> None:
        """Drop what a backward pass left when it raised."""
        self.running = self.awaited = False
        self._allow_reductions()
        for unit in self._units:
            for whole in unit.gathered:
                whole.grad = None

    def _reach(self, number: int, steps: int, grad: Tensor) -> None:
        if steps != self._steps:
            raise DsAccelError(
                "step() has changed the weights since this forward pass; call backward() first"
            )
        self._begin()
        self._units[number].before_backward(grad)

    def _accumulate(self, key: tuple[int, int], grads: tuple[Tensor | None]) -> None:
        self._begin()
        if grads[0] is not None:
            self._used.add(key)

    def _penalize(self, key: tuple[int, int], grad: Tensor | None) -> None:
        if self.running and grad is not None:
            self._used.add(key)

    def _begin(self) -> None:
        if self.running:
            return
        if torch.is_grad_enabled():
            raise DsAccelError(
                "create_graph=True needs the weights after backward(), when stages 2 and 3 have "
                "freed them; use stage 1"
            )
        self.running = True
        for unit in self._units:
            unit.show(gathered=True)  # activation checkpointing runs modules again
        _internals.after_backward(self._allow_reductions)
        self._units[0].queue_final_reduction()
        _internals.after_backward(self._end)
        if self.checks:
            self._used = {key for key, param in self._real() if param.grad is not None}
            self._put_off_disputed_units()

    def _put_off_disputed_units(self) -> None:
        """Units that only some ranks' losses reach are reduced at the end, in a fixed order."""
        reached = [any(map(_internals.will_reach, nodes.values())) for nodes in self._nodes]
        _, everywhere, somewhere = self._compare(_BEFORE_BACKWARD, reached)
        if everywhere == somewhere:
            return
        self._require_gaps_filled()
        flags = zip(self._units, everywhere, somewhere, strict=True)
        disputed = {unit.module for unit, by_all, by_some in flags if by_all != by_some}
        for unit in self._units:
            unit.cancel_prefetching()
            # Those around them too, since each rank enters these at another point.
            if unit.gathered and not disputed.isdisjoint(unit.module.modules()):
                unit.put_off_reduction()
                self._put_off.append(unit)

    def _allow_reductions(self) -> None:
        while self._put_off:
            self._put_off.pop().allow_reduction()

    def _end(self) -> None:
        self.running = self.awaited = False
        if not self.checks:
            return
        real = self._real()
        same_route, everywhere, somewhere = self._compare(
            _AFTER_BACKWARD, [key in self._used for key, _ in real]
        )
        for (_, param), used in zip(real, somewhere, strict=True):
            # No gradient, rather than FSDP's zeros, or the parameter would decay.
            if not used or not same_route:
                param.grad = None
        if not same_route:
            self._failure = DIFFERENT_UNITS
        elif everywhere != somewhere:
            self._require_gaps_filled()

    def _require_gaps_filled(self) -> None:
        if not self._fills_gaps:
            raise DsAccelError("ranks used different parameters; that needs torch 2.13 or stage 1")

    def _real(self) -> list[tuple[tuple[int, int], Tensor]]:
        return [((n, i), p) for n, unit in enumerate(self._units) for i, p in enumerate(unit.real)]

    def _compare(self, moment: int, flags: Sequence[bool]) -> _Comparison:
        """All moments send as much, so that ranks at different ones meet and can say so."""
        trainable = [param.requires_grad for _, param in self._real()]
        padding = [0] * (len(trainable) + len(self._units) - len(flags))
        facts = [moment, fingerprint(trainable), self._communication.route]
        self._communication.route = 0
        with explaining_mismatch():
            lowest, highest = extremes([*facts, *map(int, flags), *padding], self._device)
        if lowest[0] != highest[0]:
            raise DsAccelError("at stages 2 and 3, every rank must call backward() when one does")
        if lowest[1] != highest[1]:
            raise DsAccelError("at stages 2 and 3, every rank must freeze the same parameters")
        if moment == _BEFORE_BACKWARD:  # a difference is reported once the pass has ended
            self._communication.route = facts[2]
        end = len(facts) + len(flags)
        return _Comparison(lowest[2] == highest[2], lowest[3:end], highest[3:end])
