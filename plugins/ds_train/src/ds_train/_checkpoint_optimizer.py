"""An optimizer's state as checkpoint entries, keyed `optimizer/NAME/KEY` whoever holds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ds_accel.optim import FusedAdam, FusedOptimizer
from ds_train import _checkpoint_compressed as compressed
from ds_train import _checkpoint_data as data
from ds_train import _checkpoint_lean as lean
from ds_train._checkpoint_extra import portable
from ds_train._checkpoint_folder import CheckpointError
from ds_train._lean.encoding import encode_state
from ds_train._lean.optimizer import LeanAdamW
from ds_train._names import plain
from ds_train._offload import Offloaded
from ds_train._onebit.base import CompressedOptimizer
from ds_train._optimizers import AdaptedOptimizer
from ds_train._optimizers.parts import kind_of, with_inner
from ds_train._process_group import position

_MEMBERS = ("params", "param_names")
_WEIGHTS_ALONE = "leave out the optimizer to load the weights alone"


class OptimizerEntries:
    def __init__(self, optimizer: Optimizer, names: dict[Tensor, str]) -> None:
        if not isinstance(optimizer, Optimizer):
            raise CheckpointError(f"{type(optimizer).__name__} is not a torch optimizer")
        if any(p not in names for group in optimizer.param_groups for p in group["params"]):
            raise CheckpointError("the optimizer has a parameter that is not the model's")
        self._optimizer, self._names = optimizer, names
        self._local: Any = getattr(optimizer, "optim", optimizer)  # at stage 1, this rank's part
        self._groups = [
            {**group, "params": [names[param] for param in group["params"]]}
            for group in optimizer.param_groups
        ]
        self._is_adapted = isinstance(optimizer, AdaptedOptimizer)
        own_kind = self._local.kind if self._is_adapted else kind_of([self._local])
        self._kind = getattr(optimizer, "_KIND", own_kind)

    def split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's entries, and what all ranks have alike."""
        rest = {"groups": self._groups, "optimizer": self._kind}
        if isinstance(self._optimizer, CompressedOptimizer):
            tensors, rest[compressed.KEY] = compressed.split(self._optimizer, self._names)
            return tensors, portable(rest)
        self._check_state_is_in_sight()
        state = self._local.state
        rest["shared_state"] = {k: v for k, v in state.items() if not isinstance(k, Tensor)}
        tensors = {
            f"optimizer/{name}/{key}": value if isinstance(value, Tensor) else portable(value)
            for param, name in self._names.items()
            for key, value in lean.for_saving(state.get(param, {})).items()
        }
        return tensors, portable(rest)

    def has_codes(self) -> bool:
        states = self._local.state.values()
        return any(isinstance(state, dict) and lean.CODES in state for state in states)

    def check_fits(self, stored: data.Stored) -> None:
        rest = stored.rest
        theirs = [set(map(plain, group["params"])) for group in rest["groups"]]
        kind = rest.get("optimizer") or rest.get(compressed.KEY, {}).get("kind", "Adam")
        if kind != self._kind:
            raise CheckpointError(
                f"the checkpoint has the state of {kind}, not of {self._kind}; {_WEIGHTS_ALONE}"
            )
        if [set(group["params"]) for group in self._groups] != theirs:
            raise CheckpointError(
                f"the checkpoint's optimizer has other parameter groups; {_WEIGHTS_ALONE}"
            )
        if isinstance(self._local, FusedOptimizer):
            for group, saved_group in zip(self._groups, rest["groups"], strict=True):
                self._local.config_of({**group, **saved_group})
        for param, _, saved in self._held(stored):
            if lean.CODES in saved:
                like = torch.empty(param.shape, device="meta") if self._is_whole(param) else param
                lean.check_readable(like, saved, self._names[param])

    def empty_tensors(self, stored: data.Stored) -> dict[str, Any]:
        """To load into. The old state goes first, so that memory never holds both."""
        if isinstance(self._optimizer, CompressedOptimizer):
            return compressed.empty_tensors(stored.entries, position()[0])
        self._local.state.clear()
        return {
            self._path(param, key): self._empty(param, group, key, entry)
            for param, group, saved in self._held(stored)
            if not self._is_coded(param, group, saved)
            for key, entry in saved.items()
        }

    def read_coded(self, stored: data.Stored) -> dict[str, Any]:
        """The rest: state that had or gets 8-bit codes. Only one parameter's is decoded at once."""
        return {
            self._path(param, key): value
            for param, group, saved in self._held(stored)
            if self._is_coded(param, group, saved)
            for key, value in self._read_coded(stored, param, group, saved).items()
        }

    def restore(self, tensors: dict[str, Any], rest: dict[str, Any]) -> None:
        if isinstance(self._optimizer, CompressedOptimizer):
            compressed.restore(self._optimizer, self._names, tensors, rest)
            return
        params = {name: param for param, name in self._names.items()}
        for path, value in tensors.items():
            name, key = _parse(path)
            self._local.state[params[name]][key] = value
        self._local.state.update(rest.get("shared_state", {}))
        for group, theirs in zip(self._optimizer.param_groups, rest["groups"], strict=True):
            group.update({key: value for key, value in theirs.items() if key not in _MEMBERS})

    def _held(self, stored: data.Stored) -> Iterator[tuple[Tensor, dict[str, Any], dict[str, Any]]]:
        """Each parameter whose state this rank keeps, with its saved settings and entries."""
        entries: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, entry in stored.entries.items():
            if path.startswith("optimizer/"):
                name, key = _parse(path)
                entries[name][key] = entry
        for group, theirs in zip(self._local.param_groups, stored.rest["groups"], strict=True):
            # The state's device follows this run's settings, and its format the saved ones.
            settings = group | {key: theirs[key] for key in theirs.keys() & {"fp32_state"}}
            for param in group["params"]:
                if not self._is_adapted or self._local.holds(param):
                    yield param, settings, entries[self._names[param]]

    def _path(self, param: Tensor, key: str) -> str:
        return f"optimizer/{self._names[param]}/{key}"

    def _gets_codes(self, param: Tensor, group: dict[str, Any]) -> bool:
        parts = self._local.parts if self._is_adapted else [self._local]
        return any(
            isinstance(part, LeanAdamW)
            and part.keeps_codes(param, group)
            and (len(parts) == 1 or any(param in set(g["params"]) for g in part.param_groups))
            for part in parts
        )

    def _is_coded(self, param: Tensor, group: dict[str, Any], saved: dict[str, Any]) -> bool:
        # An adapted optimizer keeps the master for itself, and its part encodes when it steps.
        encodes = "exp_avg" in saved and not self._is_adapted and self._gets_codes(param, group)
        return encodes or lean.CODES in saved

    def _read_coded(
        self, stored: data.Stored, param: Tensor, group: dict[str, Any], saved: dict[str, Any]
    ) -> Mapping[str, Any]:
        name = self._names[param]
        gets_codes = self._gets_codes(param, group) and not (
            self._is_adapted and "remainder" in saved
        )
        targets: dict[str, Any] = {k: self._empty(param, group, k, e) for k, e in saved.items()}
        if lean.CODES in saved:
            targets[lean.SCALE] = lean.empty_scales(targets[lean.CODES], saved[lean.SCALE])
        paths = {self._path(param, key): target for key, target in targets.items()}
        weight, weight_path = None, f"model/{name}"
        if not gets_codes:  # a master is made of the remainder and the weight as it was saved
            weight = paths[weight_path] = self._empty(param, group, "", stored.entries[weight_path])
        loaded = stored.read(paths, alone=True)
        state = {key: loaded[self._path(param, key)] for key in targets}
        own = lean.for_this_rank(state, weight) if lean.CODES in saved else state
        return encode_state(param, own, name) if gets_codes and not self._is_adapted else own

    def _empty(self, param: Tensor, group: dict[str, Any], key: str, entry: Any) -> Tensor | None:
        if not hasattr(entry, "size"):
            return None
        on_device = (
            isinstance(self._local, FusedAdam) or group.get("fused") or group.get("capturable")
        )
        on_host = isinstance(self._local, Offloaded) or (key == "step" and not on_device)
        home = "cpu" if on_host else param.device
        if entry.size != param.shape or self._is_whole(param):
            return data.empty(entry, home)
        return torch.zeros_like(param, dtype=entry.properties.dtype, device=home)

    def _is_whole(self, param: Tensor) -> bool:
        """Whether one rank keeps all the state of a sharded parameter."""
        return isinstance(param, DTensor) and self._is_adapted and not self._local.steps_shards

    def _check_state_is_in_sight(self) -> None:
        for part in with_inner([self._local]):
            if len(with_inner([part])) > 1:
                continue  # its parts answer for it
            if (part.state and part.state is not self._local.state) or _saves_more(part):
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
