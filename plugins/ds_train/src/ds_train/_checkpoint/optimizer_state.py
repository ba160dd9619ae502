"""An optimizer's state as checkpoint entries, keyed `optimizer/NAME/KEY` whoever holds them.

It knows no optimizer by its class. One whose state is not as torch's describes it, through any of:

- `state_kind`: optimizers of one kind load each other's state;
- `rule_for(param, group)`: the `UpdateRule` that lays out this parameter's state, or None;
- `state_device(param)`;
- `holds(param)`, `holds_whole(param)`: whether this rank has its state, and has it unsharded;
- `keeps_masters_apart`: it never keeps a remainder in place of a master weight;
- `checkpoint_entries(names)`: `Entries` of its own, if its state is not by parameter.
"""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ds_accel.optim import State
from ds_accel.tensors import local_shard
from ds_train._checkpoint import data
from ds_train._checkpoint import lean_state as lean
from ds_train._checkpoint.extra import portable
from ds_train._checkpoint.folder import CheckpointError
from ds_train._inspection import kind_of, with_inner
from ds_train._lean.encoding import MOMENTS
from ds_train._names import plain

_MEMBERS = ("params", "param_names")
_WEIGHTS_ALONE = "leave out the optimizer to load the weights alone"


def entries_of(optimizer: Optimizer, names: dict[Tensor, str]) -> Entries:
    if not isinstance(optimizer, Optimizer):
        raise CheckpointError(f"{type(optimizer).__name__} is not a torch optimizer")
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise CheckpointError("the optimizer has a parameter that is not the model's")
    own = getattr(optimizer, "checkpoint_entries", None)
    return own(names) if own else _ByParameter(optimizer, names)


class Entries(abc.ABC):
    def __init__(self, optimizer: Any, names: dict[Tensor, str]) -> None:
        self.optimizer, self.names = optimizer, names
        self.local: Any = getattr(optimizer, "optim", optimizer)  # at stage 1, this rank's part
        self.groups = [
            {**group, "params": [names[param] for param in group["params"]]}
            for group in optimizer.param_groups
        ]
        self._kind = getattr(self.local, "state_kind", None) or kind_of([self.local])

    @abc.abstractmethod
    def split_state(self) -> tuple[dict[str, Any], dict[str, Any]]: ...

    @abc.abstractmethod
    def read(self, stored: data.Stored) -> dict[str, Any]:
        """What `restore` takes. It makes no collective call."""

    @abc.abstractmethod
    def restore(self, tensors: dict[str, Any], rest: dict[str, Any]) -> None: ...

    def split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's entries, and what all ranks have alike."""
        tensors, rest = self.split_state()
        return tensors, portable({"groups": self.groups, "optimizer": self._kind, **rest})

    def check_fits(self, stored: data.Stored) -> None:
        rest = stored.rest
        theirs = [set(map(plain, group["params"])) for group in rest["groups"]]
        kind = rest.get("optimizer") or rest.get("compression", {}).get("kind", "Adam")
        if kind != self._kind:
            raise CheckpointError(
                f"the checkpoint has the state of {kind}, not of {self._kind}; {_WEIGHTS_ALONE}"
            )
        if [set(group["params"]) for group in self.groups] != theirs:
            raise CheckpointError(
                f"the checkpoint's optimizer has other parameter groups; {_WEIGHTS_ALONE}"
            )


class _ByParameter(Entries):
    def split_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._check_state_is_in_sight()
        state, tensors = self.local.state, {}
        for group in self.local.param_groups:
            for param in group["params"]:
                own = state.get(param, {})
                blocks = self._blocks(param, group, own)
                for key, value in own.items():
                    value = (
                        blocks[key].for_saving(value, self._like(param)) if key in blocks else value
                    )
                    tensors[self._path(param, key)] = (
                        value if isinstance(value, Tensor) else portable(value)
                    )
        shared = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        return tensors, {"shared_state": shared}

    def check_fits(self, stored: data.Stored) -> None:
        super().check_fits(stored)
        if hasattr(self.local, "config_of"):
            for group, saved_group in zip(self.groups, stored.rest["groups"], strict=True):
                self.local.config_of({**group, **saved_group})
        for param, group, saved in self._held(stored):
            like, name = self._like(param), self.names[param]
            if lean.CODES in saved:
                lean.check_readable(like, saved, name)
                continue
            for key, kind in self._blocks(param, group, saved).items():
                if saved[key].size != kind.saved_shape(like):
                    raise CheckpointError(
                        f"the {key} of {name} loads only with the sharding that it was saved with"
                    )

    def read(self, stored: data.Stored) -> dict[str, Any]:
        """The old state goes first, so that memory never holds both.

        State that had or gets 8-bit codes is decoded one parameter at a time.
        """
        self.local.state.clear()
        targets, blocks = {}, {}
        coded: dict[Any, Any] = {}
        for param, group, saved in self._held(stored):
            if self._is_coded(param, group, saved):
                state = self._read_coded(stored, param, group, saved)
                coded |= {self._path(param, key): value for key, value in state.items()}
                continue
            like, kinds = self._like(param), self._blocks(param, group, saved)
            for key, entry in saved.items():
                path = self._path(param, key)
                targets[path] = self._empty(param, group, key, entry)
                if kind := kinds.get(key):
                    own = targets[path].new_empty(kind.shape_for(local_shard(like)))
                    targets[path], blocks[path] = kind.for_saving(own, like), (kind, like)
        loaded = stored.read(targets, alone=True)
        return (
            coded | loaded | {p: k.from_saved(loaded[p], like) for p, (k, like) in blocks.items()}
        )

    def restore(self, tensors: dict[str, Any], rest: dict[str, Any]) -> None:
        params = {name: param for param, name in self.names.items()}
        for path, value in tensors.items():
            name, key = _parse(path)
            self.local.state[params[name]][key] = value
        self.local.state.update(rest.get("shared_state", {}))
        for group, theirs in zip(self.optimizer.param_groups, rest["groups"], strict=True):
            group.update({key: value for key, value in theirs.items() if key not in _MEMBERS})

    def _ask(self, question: str, default: Any, *arguments: Any) -> Any:
        method = getattr(self.local, question, None)
        return method(*arguments) if method else default

    def _like(self, param: Tensor) -> Tensor:
        """A tensor that is sharded as the parameter's state is."""
        is_whole = isinstance(param, DTensor) and self._ask("holds_whole", False, param)
        return torch.empty(param.shape, device="meta") if is_whole else param

    def _blocks(
        self, param: Tensor, group: dict[str, Any], state: Mapping[str, Any]
    ) -> dict[str, State]:
        """The state that has a value for each block of a shard. Codes may be another rule's."""
        rule = self._ask("rule_for", None, param, group) if state else None
        kinds = MOMENTS if lean.CODES in state else rule.state if rule else {}
        return {key: kind for key, kind in kinds.items() if kind.block and key in state}

    def _held(self, stored: data.Stored) -> Iterator[tuple[Tensor, dict[str, Any], dict[str, Any]]]:
        """Each parameter whose state this rank keeps, with its saved settings and entries."""
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, entry in stored.entries.items():
            if path.startswith("optimizer/"):
                name, key = _parse(path)
                entries[name][key] = entry
        for group, theirs in zip(self.local.param_groups, stored.rest["groups"], strict=True):
            # The state's device follows this run's settings, and its format the saved ones.
            settings = group | theirs | {key: group.get(key) for key in ("fused", "capturable")}
            for param in group["params"]:
                if self._ask("holds", True, param):
                    yield param, settings, entries[self.names[param]]

    def _path(self, param: Tensor, key: str) -> str:
        return f"optimizer/{self.names[param]}/{key}"

    def _encoder(self, param: Tensor, group: dict[str, Any]) -> Any:
        """What turns Adam's state into codes, if this parameter is to have those."""
        rule = self._ask("rule_for", None, param, group)
        return rule.convert if rule and lean.CODES in rule.state else None

    def _is_coded(self, param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> bool:
        if lean.CODES in saved:
            return True
        is_apart = getattr(self.local, "keeps_masters_apart", False)
        return "exp_avg" in saved and not is_apart and bool(self._encoder(param, group))

    def _read_coded(
        self, stored: data.Stored, param: Tensor, group: dict[str, Any], saved: dict[str, Any]
    ) -> Mapping[str, Any]:
        name, is_apart = self.names[param], getattr(self.local, "keeps_masters_apart", False)
        encode = None if is_apart and "remainder" in saved else self._encoder(param, group)
        targets: dict[str, Any] = {k: self._empty(param, group, k, e) for k, e in saved.items()}
        if lean.CODES in saved:
            targets[lean.SCALE] = lean.empty_scales(targets[lean.CODES], saved[lean.SCALE])
        paths = {self._path(param, key): target for key, target in targets.items()}
        weight, weight_path = None, f"model/{name}"
        if not encode:  # a master is made of the remainder and the weight as it was saved
            weight = paths[weight_path] = self._empty(param, group, "", stored.entries[weight_path])
        loaded = stored.read(paths, alone=True)
        state = {key: loaded[self._path(param, key)] for key in targets}
        own = lean.for_this_rank(state, weight) if lean.CODES in saved else state
        return encode(param, own, name) if encode and not is_apart else own

    def _empty(self, param: Tensor, group: dict[str, Any], key: str, entry: Any) -> Any:
        if not hasattr(entry, "size"):
            return None
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        home = self._ask("state_device", "cpu" if on_host else param.device, param)
        if entry.size != param.shape or self._like(param) is not param:
            return data.empty(entry, home)
        return torch.zeros_like(param, dtype=entry.properties.dtype, device=home)

    def _check_state_is_in_sight(self) -> None:
        for part in with_inner([self.local]):
            if len(with_inner([part])) > 1:
                continue  # its parts answer for it
            if (part.state and part.state is not self.local.state) or _saves_more(part):
                raise CheckpointError(
                    f"{type(part).__name__} keeps state outside the optimizer's .state, where a "
                    "checkpoint would lose it"
                )


def _saves_more(part: Optimizer) -> bool:
    if type(part).state_dict is Optimizer.state_dict:
        return False
    # A state that several parts share has parameters that this one cannot number.
    state, part.state = part.state, defaultdict(dict)
    try:
        return bool(part.state_dict().keys() - {"state", "param_groups"})
    finally:
        part.state = state


def _parse(path: str) -> tuple[str, str]:
    name, _, key = path.removeprefix("optimizer/").rpartition("/")
    return name, key
