"""Fused inference for transformers' decoders, on any ds-accel device."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_infer._accelerate import accelerate
    from ds_infer._engine.engine import Engine
    from ds_infer._engine.request import Request, Result, Update

__all__ = ["Engine", "Request", "Result", "Update", "accelerate"]

_HOMES = {"accelerate": "_accelerate", "Engine": "_engine.engine"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use: this package is imported whenever plugins are listed, and that needs no torch.
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_engine.request')}"), name)
