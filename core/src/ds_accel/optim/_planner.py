"""Sorting the parameters that have gradients into batches, at a cost in proportion to them.

A parameter is validated once, and again when one of its tensors changes. While the same ones have
gradients, their batches and kernels are kept too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from itertools import chain
from operator import le
from typing import Any

import torch
from torch import Tensor

from ds_accel.optim import _state
from ds_accel.optim._batch import Active, Batch, Entry, Kind, Launch
from ds_accel.optim._rule import Offload
from ds_accel.optim._sharding import check_placements
from ds_accel.optim._validation import check_parameter, check_state
from ds_accel.tensors import any_freed, check_disjoint, check_plain, local_shard

_ADVICE = "; list each tensor once, and tie weights by using one Parameter in both places"


class Planner:
    def __init__(self, offload: Offload | None = None, label: str = "parameter {1}") -> None:
        """`label` makes a parameter's name in errors from its group's number and its position."""
        self._offload, self._label = offload, label
        self._entries: dict[tuple[int, int], Entry] = {}
        self._members: list[Any] | None = None  # what `_batches` were made for
        self._batches: list[tuple[int, Batch]] = []
        self._all_apart: bool | None = None
        self._kinds: dict[Kind, Kind] = {}  # one of each, so that identity tells them apart
        self.counters = _state.VersionCounters()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self._offload, self._label)  # a copy must not inherit addresses

    def home(self, param: Tensor) -> torch.device:
        """Where this parameter's state lives."""
        return torch.device("cpu") if self._offload else param.device

    def plan(
        self, groups: Sequence[Active], state: MutableMapping[Tensor, Any] | None = None
    ) -> list[Launch]:
        """Given `state`, it adds what is missing there, but only once all has proved valid."""
        members = [(group.positions, group.rules) for group in groups]
        found = self._gather(groups) if members == self._members else None
        if found is None or not all(batch.fits(group, columns) for batch, group, columns in found):
            self._members, self._batches = None, []
            self._batches, self._members = self._replan(groups, state), members
            found = self._gather(groups)
        return [batch.launch(columns, group.config) for batch, group, columns in found]

    def _gather(self, groups: Sequence[Active]) -> list[tuple[Batch, Active, list[Any]]]:
        return [(batch, groups[n], batch.columns(groups[n])) for n, batch in self._batches]

    def _replan(
        self, groups: Sequence[Active], state: MutableMapping[Tensor, Any] | None
    ) -> list[tuple[int, Batch]]:
        fresh = self._renew_entries(groups, completes=state is not None)
        entries = [[self._entries[n, at] for at in g.positions] for n, g in enumerate(groups)]
        # Strided tensors whose extents meet may only be interleaving.
        if not (self._all_apart or _are_apart(list(chain(*entries)))):
            self._check_disjoint(groups)
        batches = []
        for number, (group, own) in enumerate(zip(groups, entries, strict=True)):
            alike = defaultdict(list)
            for index, entry in enumerate(own):
                alike[id(entry.kind)].append(index)
            for indices in alike.values():
                members = [own[index] for index in indices]
                batches.append((number, Batch(group, indices, members, self._offload)))
        if state is not None:
            for param, completed in fresh.items():
                state[param].clear()
                state[param].update(completed)
        return batches

    def _renew_entries(self, groups: Sequence[Active], completes: bool) -> dict[Tensor, Any]:
        """Validates the parameters that have changed, and returns their completed state."""
        fresh: dict[Tensor, Any] = {}
        stale, changes = [], []
        for number, group in enumerate(groups):
            known = []
            for index, (position, rule, param, grad, state) in enumerate(group.rows()):
                entry = self._entries.get((number, position))
                if entry is not None and entry.kind.rule is rule and entry.fits(param, grad, state):
                    known.append(grad)
                    continue
                what, shard = self._label.format(number, position), local_shard(param)
                check_parameter(rule, shard, grad, what)
                check_placements(param)
                if completes:
                    if param not in fresh:
                        fresh[param] = _state.completed(rule, param, state, what, self.home(shard))
                        changes.append((fresh[param], state))
                    state = group.states[index] = fresh[param]
                check_state(rule, shard, state, what, self.home(shard))
                stale.append(((number, position), (rule, param, grad, state)))
            for position, *_, grad, _ in group.rows() if any_freed(known) else ():
                check_plain(grad, f"the gradient of {self._label.format(number, position)}")
        if stale:
            self._all_apart = None
        elif self._all_apart is None:  # once the entries have settled, this spares later checks
            self._all_apart = _are_apart(self._entries.values())
        _state.adopt(changes, self.counters)
        for key, row in stale:
            entry = self._entries[key] = Entry(*row, self.counters[self.home(local_shard(row[1]))])
            entry.kind = self._kinds.setdefault(entry.kind, entry.kind)
        return fresh

    def _check_disjoint(self, groups: Sequence[Active]) -> None:
        named = [
            list(self._named(number, position, param, state))
            for number, group in enumerate(groups)
            for position, _, param, _, state in group.rows()
        ]
        check_disjoint([each[0] for each in named], advice=_ADVICE)  # the likeliest cause
        check_disjoint(chain(*named))

    def _named(self, number: int, position: int, param: Tensor, state: Any) -> Iterator[Any]:
        entry, what = self._entries[number, position], self._label.format(number, position)
        names = [what, *(f"the {key} of {what}" for key in entry.kind.keys)]
        return zip(entry.written(param, state), names, strict=True)


def _are_apart(entries: Collection[Entry]) -> bool:
    starts = sorted(chain.from_iterable(entry.starts for entry in entries))
    ends = sorted(chain.from_iterable(entry.ends for entry in entries))
    return all(map(le, ends, starts[1:]))
