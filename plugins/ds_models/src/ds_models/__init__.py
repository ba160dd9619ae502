"""What a language model is, for training and serving alike."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from ds_models.family import Family

if TYPE_CHECKING:
    from ds_models.loading import load

__all__ = ["Family", "load"]

# Only once transformers is there, since it is slow to import.
register_post_import_hook(
    lambda _: import_module("ds_models.formats.quantizer"), "transformers.quantizers.auto"
)


def __getattr__(name: str) -> Any:
    if name != "load":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use: this package is imported whenever plugins are listed, and that needs no torch.
    from ds_models.loading import load

    return load
