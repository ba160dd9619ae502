"""An optimizer's state as checkpoint entries, keyed `optimizer/NAME/KEY` whoever holds them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ds_accel.optim import FusedAdam
from ds_train import _checkpoint_compressed as compressed
from ds_train import _checkpoint_data as data
from ds_train._checkpoint_extra import portable
from ds_train._checkpoint_folder import CheckpointError
from ds_train._names import plain
from ds_train._offload import CPUAdam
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
            for key, value in state.get(param, {}).items()
        }
        return tensors, portable(rest)

    def check_fits(self, rest: dict[str, Any]) -> None:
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

    def empty_tensors(self, entries: dict[str, Any]) -> dict[str, Any]:
        """To load into. The old state goes first, so that memory never holds both."""
        if isinstance(self._optimizer, CompressedOptimizer):
            return compressed.empty_tensors(entries, position()[0])
        self._local.state.clear()
        held = {
            self._names[param]: (param, group)
            for group in self._local.param_groups
            for param in group["params"]
            if not self._is_adapted or self._local.holds(param)
        }
        return {
            path: self._empty(*held[name], key, entry)
            for path, entry in entries.items()
            for name, key in [_parse(path)]
            if path.startswith("optimizer/") and name in held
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

    def _empty(self, param: Tensor, group: dict[str, Any], key: str, entry: Any) -> Tensor | None:
        if not hasattr(entry, "size"):
            return None
        on_device = (
            isinstance(self._local, FusedAdam) or group.get("fused") or group.get("capturable")
        )
        on_host = isinstance(self._local, CPUAdam) or (key == "step" and not on_device)
        home = "cpu" if on_host else param.device
        is_whole = isinstance(param, DTensor) and self._is_adapted and not self._local.steps_shards
        if entry.size != param.shape or is_whole:
            return data.empty(entry, home)
        return torch.zeros_like(param, dtype=entry.properties.dtype, device=home)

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
