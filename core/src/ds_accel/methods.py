"""Replacing a method of one module, without changing its class."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn


class Method:
    """It holds its module weakly, so that `del model` frees the weights at once.

    An optional one only does faster what the class's method does, so others may remove it.
    """

    is_optional = False

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def module(self) -> Any:
        if (module := self._module()) is None:
            raise ReferenceError("the model is gone; keep it while using its methods")
        return module

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))
