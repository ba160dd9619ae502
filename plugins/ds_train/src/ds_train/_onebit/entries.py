"""A 1-bit optimizer's state as checkpoint entries.

Once synchronized, its ranks differ only in their error buffers, which are keyed `errors/RANK/KEY`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ds_train._checkpoint.data import Stored, empty
from ds_train._checkpoint.optimizer_state import Entries
from ds_train._names import plain
from ds_train._onebit.state_dicts import ERRORS, KEY
from ds_train._process_group import position

if TYPE_CHECKING:
    from ds_train._onebit.base import CompressedOptimizer

_STALE = ("anchor", "travel")  # of no use after a synchronisation


class CompressedEntries(Entries):
    optimizer: CompressedOptimizer

    def split_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's tensors, and the plain numbers, which are every rank's."""
        own = self.optimizer.state_dict()[KEY]
        tensors = {f"errors/{own['rank']}/{key}": own.pop(key) for key in ERRORS if key in own}
        own["state"] = {}
        for param, state in self.optimizer.state.items():
            numbers = own["state"][self.names[param]] = {}
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    numbers[key] = value
                elif key not in _STALE:
                    tensors[f"optimizer/{self.names[param]}/{key}"] = value
        return tensors, {KEY: own}

    def read(self, stored: Stored) -> dict[str, Any]:
        # A new rank takes rank 0's errors, only for the optimizer to refuse them with a warning.
        rank = position()[0] if f"errors/{position()[0]}/{ERRORS[0]}" in stored.entries else 0
        starts = ("optimizer/", f"errors/{rank}/")
        wanted = {key: entry for key, entry in stored.entries.items() if key.startswith(starts)}
        return stored.read({key: empty(entry, "cpu") for key, entry in wanted.items()}, alone=True)

    def restore(self, tensors: dict[str, Any], rest: dict[str, Any]) -> None:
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
            {**theirs, "params": ours["params"]}
            for ours, theirs in zip(self.groups, rest["groups"], strict=True)
        ]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups, KEY: own})
