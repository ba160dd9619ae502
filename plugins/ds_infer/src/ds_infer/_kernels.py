"""The kernels that a decoder uses, looked up once, and bound without the ops' own checks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ds_accel.contracts import Op, op_named

Call = Callable[[], object]


class Kernels:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._binders: dict[str, Callable[..., Call]] = {}
        self._generations: dict[Op, int] = {}
        self.names: dict[str, str] = {}  # of the kernel that serves each op

    def bind(self, op: str, *operands: Any) -> Call:
        """The operands are the kernel's own, in order, and must meet the op's contract."""
        return (self._binders.get(op) or self._look_up(op))(*operands)

    def are_current(self) -> bool:
        """A pin changes which kernels serve."""
        return all(op.generation == seen for op, seen in list(self._generations.items()))

    def _look_up(self, name: str) -> Callable[..., Call]:
        op = op_named(name)
        generation = op.generation
        self.names[name], kernel = op.select(self._device, self._dtype)
        self._generations[op] = generation
        self._binders[name] = getattr(kernel, "bind", functools.partial(functools.partial, kernel))
        return self._binders[name]


def chained(calls: Iterable[Call]) -> list[Call]:
    """Neighbours that have the same `chain` are made into one call by it."""
    runs = itertools.groupby(calls, key=lambda call: getattr(call, "chain", None))
    return [call for chain, run in runs for call in (run if chain is None else [chain(list(run))])]
