"""Replacing a method of one module, without changing its class."""

from __future__ import annotations

import operator
import warnings
import weakref
from typing import Any

from torch import nn

from ds_accel._internals import REPLICATE
from ds_accel.errors import DsAccelError, FallbackWarning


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


def guard_copies(module: nn.Module) -> None:
    """Keep shallow copies of the module from calling its methods, which would run the original."""
    vars(module).update({"__getstate__": _GetState(module), REPLICATE: _Replicate(module)})


class _GetState(Method):
    is_optional = True

    def __call__(self) -> dict[str, Any]:
        kind: Any = type(self.module)
        state = kind.__getstate__(self.module)
        return {k: _ForDeepCopies(v) if isinstance(v, Method) else v for k, v in state.items()}


class _ForDeepCopies:
    """A deep copy or a pickle of this is one of the method. A shallow copy keeps this itself."""

    def __init__(self, method: Method) -> None:
        self._method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._method], 0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise DsAccelError(
            "a shallow copy of a fused module would compute with the original; use copy.deepcopy"
        )


class _Replicate(Method):
    is_optional = True

    def __call__(self) -> nn.Module:
        methods = {k: v for k, v in vars(self.module).items() if isinstance(v, Method)}
        if not all(method.is_optional for method in methods.values()):
            raise DsAccelError(
                "DataParallel cannot run this fused model; use a process for each GPU"
            )
        message = "DataParallel's replicas are not fused; use a process for each GPU"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        for name in methods:
            del vars(replica)[name]
        return replica
