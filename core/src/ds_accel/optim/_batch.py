"""Parameters that one kernel steps together, and noticing when their tensors have changed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_accel import tensors
from ds_accel.optim._rule import STEP, KernelMaker, Offload, UpdateKernel, UpdateRule
from ds_accel.optim._sharding import Spread, any_dtensor, spread_of
from ds_accel.tensors import local_shard

_address = Tensor.data_ptr


class Active(NamedTuple):
    """The parameters of one group that have gradients. All but `config` are parallel lists."""

    config: Any
    positions: Sequence[int]  # in the group
    rules: Sequence[UpdateRule]
    params: Sequence[Tensor]
    grads: Sequence[Tensor]  # local shards, where the parameters are DTensors
    states: list[dict[str, Any]]

    def rows(self) -> Iterator[tuple[int, UpdateRule, Tensor, Tensor, dict[str, Any]]]:
        return zip(self.positions, self.rules, self.params, self.grads, self.states, strict=True)


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    rule: UpdateRule
    keys: tuple[str, ...]  # of their state
    device: torch.device
    dtypes: tuple[torch.dtype, torch.dtype]
    spread: Spread
    is_sharded: bool
    is_empty: bool
    is_direct: bool  # the kernel can take the tensors as they are, with no copies


class Entry:
    """One parameter whose tensors have proved valid. It holds none of them, so pins no memory."""

    def __init__(
        self,
        rule: UpdateRule,
        param: Tensor,
        grad: Tensor,
        state: Mapping[str, Any],
        counter: Tensor,
    ) -> None:
        layout, shard = rule.layout(param), local_shard(param)
        shaped = [local_shard(state[key]) for key, kind in layout.items() if not kind.block]
        model = _model(rule, shard)
        is_direct = (
            not shard.is_complex()
            and all(tensors.same_layout(tensor, model) for tensor in (shard, grad, *shaped))
            and all(state[key].is_contiguous() for key, kind in layout.items() if kind.block)
        )
        dtypes = shard.dtype.to_real(), grad.dtype.to_real()
        sharding = spread_of(param), any_dtensor([param, *state.values()])
        self.kind = Kind(
            rule, (*layout, STEP), shard.device, dtypes, *sharding, not shard.numel(), is_direct
        )
        written = self.written(param, state)
        self._same_layout = tensors.layout_guard([grad, *written])
        self._addresses = list(map(_address, written))
        extents = [tensors.extent(tensor) for tensor in written if tensor.numel()]
        self.starts, self.ends = zip(*extents, strict=True)
        self.counter = counter  # most state shares its version counter; these keys have their own
        _, *apart = tensors.version_representatives([counter, *written[1:]])
        self.own_counters = [self.kind.keys[index - 1] for index in apart]

    def written(self, param: Tensor, state: Mapping[str, Any]) -> list[Any]:
        found = [param, *map(state.get, self.kind.keys)]
        return list(map(local_shard, found)) if self.kind.is_sharded else found

    def fits(self, param: Tensor, grad: Tensor, state: Mapping[str, Any]) -> bool:
        """Whether only the gradient's address has changed, if that."""
        written = self.written(param, state)
        return self._same_layout(grad, *written) and list(map(_address, written)) == self._addresses


class Launch(NamedTuple):
    """One kernel with its tensors, for one step. Empty parameters have no kernel."""

    kernel: UpdateKernel | None
    batch: Any
    config: Any
    spread: Spread
    copy_back: list[tuple[Tensor, Tensor]]
    modified: list[Tensor]  # their version counters are those of all that the launch writes


class Batch:
    """The parameters at `indices` of one group's active ones."""

    def __init__(
        self, active: Active, indices: list[int], entries: list[Entry], offload: Offload | None
    ) -> None:
        self._kind = kind = entries[0].kind
        self._indices, self._entries, op = indices, entries, kind.rule.op
        self._generation = op.generation
        self._guards: tuple[Callable[..., bool], Callable[..., bool]] | None = None
        self._own_counters = [
            (2 + kind.keys.index(key), row)
            for row, entry in enumerate(entries)
            for key in entry.own_counters
        ]
        self._kernel = None  # kept only if direct, since copies move at every step
        if not kind.is_empty:
            home = torch.device("cpu") if offload else kind.device
            maker = KernelMaker(kind.rule, op.select(home, *kind.dtypes)[1])
            self._make_kernel = functools.partial(offload, maker) if offload else maker
            if kind.is_direct:
                self._kernel = self._make_kernel(self._named(self.columns(active)))

    def columns(self, active: Active) -> list[Any]:
        """The parameters, the gradients, and each key's state, which is None where missing."""
        lists: Sequence[Any] = active.params, active.grads, active.states
        if len(self._indices) < len(active.params):
            lists = [list(map(each.__getitem__, self._indices)) for each in lists]
        params, grads, states = lists
        state = [list(map(dict.get, states, repeat(key))) for key in self._kind.keys]
        if self._kind.is_sharded:
            params, *state = (list(map(local_shard, column)) for column in (params, *state))
        return [params, grads, *state]

    def fits(self, active: Active, columns: list[Any]) -> bool:
        if self._generation != self._kind.rule.op.generation:
            return False
        params, grads, *state = columns
        written = list(chain(params, *state))
        if self._guards is None:
            # One guard for all is faster, but pays only now that these parameters have come again.
            rows = ((active.params[i], active.grads[i], active.states[i]) for i in self._indices)
            if not all(entry.fits(*row) for entry, row in zip(self._entries, rows, strict=True)):
                return False
            guard = getattr(self._kernel, "guard", UpdateKernel.guard)
            self._guards = tensors.layout_guard(grads), guard(written)
        same_layout, unchanged = self._guards
        return same_layout(*grads) and not tensors.any_freed(grads) and unchanged(written)

    def launch(self, columns: list[Any], config: Any) -> Launch:
        state = (columns[key][row] for key, row in self._own_counters)
        modified = [*columns[0], self._entries[0].counter, *state]
        kernel, copy_back = self._kernel, list[tuple[Tensor, Tensor]]()
        if kernel is None and not self._kind.is_empty:
            columns, copy_back = self._staged(columns)
            kernel = self._make_kernel(self._named(columns))
        return Launch(kernel, self._named(columns), config, self._kind.spread, copy_back, modified)

    def _named(self, columns: list[Any]) -> Any:
        names = ("params", "grads", *(f"{key}s" for key in self._kind.keys))
        absent = {"masters": ()} if self._kind.rule.keeps_master else {}
        return self._kind.rule.batch(**{**absent, **dict(zip(names, columns, strict=True))})

    def _staged(self, columns: list[Any]) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """Real, dense stand-ins in one order. Only the tensors that need it are copied."""
        rule, staged, copy_back = self._kind.rule, [], []
        models = [_model(rule, param) for param in columns[0]]
        for key, column in zip(("param", "grad", *self._kind.keys), columns, strict=True):
            if key == STEP or (key in rule.state and rule.state[key].block):
                copies = [tensor.contiguous() for tensor in column]
            else:
                copies = list(map(tensors.in_layout_of, models, column))
            if key != "grad":
                copy_back += [(a, b) for a, b in zip(column, copies, strict=True) if a is not b]
            staged.append([torch.view_as_real(t) if t.is_complex() else t for t in copies])
        return staged, copy_back


def _model(rule: UpdateRule, param: Tensor) -> Tensor:
    """A dense tensor with the order in which the kernel takes this parameter's elements."""
    if rule.alignment > 1 and not param.is_contiguous():  # blocks run in row-major order
        return torch.empty(param.shape, device="meta")
    return param if tensors.is_dense(param) else torch.empty_like(param, device="meta")
