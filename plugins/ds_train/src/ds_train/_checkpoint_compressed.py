"""A 1-bit optimizer's state as checkpoint entries.

Once synchronized, its ranks differ only in their error buffers, which are keyed `errors/RANK/KEY`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_train._names import plain
from ds_train._onebit.base import CompressedOptimizer
from ds_train._onebit.state_dicts import ERRORS, KEY

__all__ = ["KEY", "empty_tensors", "restore", "split"]

_STALE = ("anchor", "travel")  # of no use after a synchronisation


def split(
    optimizer: CompressedOptimizer, names: dict[Tensor, str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """This rank's tensors, and the plain numbers, which are every rank's."""
    own = optimizer.state_dict()[KEY]
    tensors = {f"errors/{own['rank']}/{key}": own.pop(key) for key in ERRORS if key in own}
    own["state"] = {}
    for param, state in optimizer.state.items():
        numbers = own["state"][names[param]] = {}
        for key, value in state.items():
            if not isinstance(value, Tensor):
                numbers[key] = value
            elif key not in _STALE:
                tensors[f"optimizer/{names[param]}/{key}"] = value
    return tensors, own


def empty_tensors(saved: dict[str, Any], rank: int) -> dict[str, Tensor]:
    # A new rank takes rank 0's errors, only for the optimizer to refuse them with a warning.
    rank = rank if f"errors/{rank}/{ERRORS[0]}" in saved else 0
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        for key, entry in saved.items()
        if key.startswith(("optimizer/", f"errors/{rank}/"))
    }


def restore(
    optimizer: CompressedOptimizer,
    names: dict[Tensor, str],
    tensors: dict[str, Tensor],
    rest: dict[str, Any],
) -> None:
    own = dict(rest[KEY])
    state = {plain(name): numbers for name, numbers in own.pop("state").items()}
    for path, tensor in tensors.items():
        kind, _, path = path.partition("/")
        owner, _, key = path.rpartition("/")
        if kind == "errors":
            own.update({key: tensor, "rank": int(owner)})
        else:
            state[owner][key] = tensor
    groups = [
        {**theirs, "params": [names[param] for param in ours["params"]]}
        for ours, theirs in zip(optimizer.param_groups, rest["groups"], strict=True)
    ]
    optimizer.load_state_dict({"state": state, "param_groups": groups, KEY: own})
