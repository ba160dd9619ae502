"""The user's data in a checkpoint. Sharded tensors go with the weights, keyed `extra/NUMBER`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, empty

from ds_train._checkpoint import data
from ds_train._checkpoint.folder import CheckpointError

KEY = "sharded_extra"

_Path = tuple[Any, ...]
Places = list[tuple[_Path, int | None]]  # of each sharded tensor, with the dimension that is split


def portable(value: Any) -> Any:
    """With numpy's scalars, which schedules leave behind, as Python's."""
    return _mapped(value, (), lambda _, leaf: leaf)


def split(extra: Any) -> tuple[Any, Places, dict[str, Tensor]]:
    places: Places = []
    tensors: dict[str, Tensor] = {}

    def take_out(path: _Path, leaf: Any) -> Any:
        if not isinstance(leaf, DTensor):
            return leaf
        first, *others = leaf.placements
        if others or first.is_partial():
            where = "".join(f"[{key!r}]" for key in path)
            raise CheckpointError(
                f"extra{where} is placed as {leaf.placements}; save full_tensor()"
            )
        tensors[f"extra/{len(places)}"] = leaf.detach()
        places.append((path, first.dim if isinstance(first, Shard) else None))
        return None

    return _mapped(extra, (), take_out), places, tensors


def empty_tensors(stored: data.Stored, model_param: Tensor | None) -> dict[str, Tensor]:
    """Sharded again if the model is, and whole if it is not."""
    tensors: dict[str, Tensor] = {}
    for number, (_, dim) in enumerate(stored.rest.get(KEY, [])):
        entry = stored.entries[key := f"extra/{number}"]
        if isinstance(model_param, DTensor):
            tensors[key] = empty(
                entry.size,
                dtype=entry.properties.dtype,
                device_mesh=model_param.device_mesh,
                placements=[Replicate() if dim is None else Shard(dim)],
            )
        else:
            tensors[key] = data.empty(entry, "cpu" if model_param is None else model_param.device)
    return tensors


def joined(rest: dict[str, Any], tensors: dict[str, Any]) -> Any:
    found = {path: tensors[f"extra/{n}"] for n, (path, _) in enumerate(rest.get(KEY, []))}
    return _mapped(rest["extra"], (), found.get)


def _mapped(value: Any, path: _Path, change: Callable[[_Path, Any], Any]) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)  # keeps its class, and a state dict's attributes
        result.clear()
        for key, item in value.items():
            result[portable(key)] = _mapped(item, (*path, portable(key)), change)
        return result
    if type(value) in (list, tuple, set):
        return type(value)(_mapped(item, (*path, i), change) for i, item in enumerate(value))
    return change(path, value.item() if isinstance(value, np.generic) else value)
