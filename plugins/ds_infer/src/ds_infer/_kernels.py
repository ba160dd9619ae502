"""The kernels that a decoder uses, looked up once, and bound without the ops' own checks."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import ds_accel
from ds_accel.contracts import Op, op_named
from ds_models.formats.matrices import Quantized

Call = Callable[[], object]

_CHAINED_ROWS = 128  # a chain cannot be interrupted, and gains nothing on long calls
_EAGER_RUNS = 2  # before a capture: they compile the kernels, and show that the binding lasts
# By their references
_READ_ON_THE_HOST = ("paged_attention", "gated_experts", "causal_conv", "gated_delta_rule")


class Kernels:
    def __init__(self, device: torch.device, dtype: torch.dtype, invariant: bool = False) -> None:
        """With `invariant`, kernels that can are asked to give a row the same bits in any batch."""
        self._device, self._dtype, self._invariant = device, dtype, invariant
        self._found: dict[str, tuple[Callable[..., Call], dict[str, Any]]] = {}
        self._generations: dict[Op, int] = {}
        self.names: dict[str, str] = {}  # of the kernel that serves each op

    def bind(self, op: str, **operands: Any) -> Call:
        """The operands must meet the op's contract. Those that are left out take its defaults."""
        binder, defaults = self._found.get(op) or self._look_up(op)
        return binder(*(defaults | operands).values())

    def multiply(self, x: Tensor, weight: Tensor | Quantized, out: Tensor) -> Call:
        if isinstance(weight, Quantized):
            op = f"linear[{weight.format}]"
            return self.bind(op, x=x, codes=weight.codes, scales=weight.scales, out=out)
        return self.bind("linear", x=x, weight=weight, out=out)

    def are_current(self) -> bool:
        """A pin changes which kernels serve."""
        return all(op.generation == seen for op, seen in list(self._generations.items()))

    def _look_up(self, name: str) -> tuple[Callable[..., Call], dict[str, Any]]:
        op = op_named(name)
        generation = op.generation
        self.names[name], kernel = op.select(self._device, self._dtype)
        self._generations[op] = generation
        binder = getattr(kernel, "bind", functools.partial(functools.partial, kernel))
        binder = getattr(kernel, "bind_invariant", binder) if self._invariant else binder
        self._found[name] = binder, {key: operand.default for key, operand in op.operands.items()}
        return self._found[name]


class Program:
    """Bound calls on `rows` tokens, to be run again and again."""

    def __init__(self, calls: Iterable[Call], rows: int, kernels: Kernels, captures: bool) -> None:
        self._calls = _chained(calls) if rows <= _CHAINED_ROWS else list(calls)
        self._kernels, self._captures, self._runs = kernels, captures, 0

    def __call__(self) -> None:
        if self._captures and self._runs == _EAGER_RUNS:
            self._capture()
        for call in self._calls:
            call()
        self._runs += 1

    def _capture(self) -> None:
        for op, kernel in self._kernels.names.items():
            if op.startswith(_READ_ON_THE_HOST) and kernel == "reference":
                raise ValueError(f"capture_graph needs a kernel for {op}; it runs on the reference")
        accelerator = ds_accel.get_accelerator()
        graph = accelerator.create_graph()
        with accelerator.capture_graph(graph):
            for call in self._calls:
                call()
        self._captured = self._calls  # they own memory that the graph uses
        self._calls = [functools.partial(accelerator.replay_graph, graph)]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """It would lower the precision of a kernel that is made of torch's operators."""
    if _has_autocast(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


_has_autocast = functools.cache(torch.amp.is_autocast_available)


def _chained(calls: Iterable[Call]) -> list[Call]:
    """Neighbours that have the same `chain` are made into one call by it."""
    runs = itertools.groupby(calls, key=lambda call: getattr(call, "chain", None))
    return [call for chain, run in runs for call in (run if chain is None else [chain(list(run))])]
