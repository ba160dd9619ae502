"""What a language model is, for training and serving alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ds_models.family import Family

if TYPE_CHECKING:
    from ds_models.loading import load

__all__ = ["Family", "load"]


def __getattr__(name: str) -> Any:
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use: this package is imported whenever plugins are listed, and that needs no torch.
    from ds_models.loading import load

    return load
