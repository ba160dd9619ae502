"""Noticing an edit to a model whose modules the fused path no longer calls."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from ds_infer import _internals
from ds_models.stock import hook_tables, torch_functions

_dtype = operator.attrgetter("dtype")


class Settings:
    """Reads attributes of modules and configs, and can tell later whether any has changed."""

    def __init__(self) -> None:
        self._owners: list[object] = []
        self._names: list[str] = []
        self._values: list[Any] = []

    def read(self, owner: object, name: str) -> Any:
        """None if there is no such attribute."""
        value = getattr(owner, name, None)
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(copy.copy(value))
        return value

    def are_current(self) -> bool:
        return list(map(getattr, self._owners, self._names, repeat(None))) == self._values


class Watch:
    """It looks at every token, with a cold cache, so each check is one loop that runs in C."""

    def __init__(self, base: nn.Module, skipped: Iterable[nn.Module], settings: Settings) -> None:
        self._modules, self._settings = list(skipped), settings
        self._attributes = list(map(vars, self._modules))
        self._classes: list[Any] = list(dict.fromkeys(map(type, [base, *self._modules])))
        self._home = vars(sys.modules[type(base).__module__])
        self._functions = [name for name, member in self._home.items() if callable(member)]
        self._hooks = hook_tables(None, ("forward",))
        self._tables = _internals.member_tables(base)
        for module in self._modules:
            self._hooks += hook_tables(module, ("forward",))
            self._tables += filter(None, _internals.member_tables(module))
        self._members = self._members_now()
        self._params = [p for module in self._modules for p in module.parameters(recurse=False)]
        # Quantized tensors have only one valid shape and layout, so their addresses are enough.
        self._floats = [param for param in self._params if param.is_floating_point()]
        self._transposed = [param for param in self._params if not param.is_contiguous()]
        self._seen = self._state()

    def sees_no_edit(self) -> bool:
        members = self._members_now()
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._state() == self._seen
            and self._settings.are_current()
        )

    def _members_now(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _state(self) -> list[object]:
        return [
            list(chain.from_iterable(filter(None, self._hooks))),
            any(map(operator.contains, self._attributes, repeat("forward"))),
            list(map(type, self._modules)),
            [kind.forward for kind in self._classes],
            list(map(self._home.get, self._functions)),
            torch_functions(),
            list(map(Tensor.data_ptr, self._params)),
            list(map(Tensor.numel, self._floats)),
            list(map(_dtype, self._floats)),
            list(map(Tensor.is_contiguous, self._floats)),
            list(map(Tensor.stride, self._transposed)),
        ]
