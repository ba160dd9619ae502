"""Fused inference for transformers' decoders, on any ds-accel device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_infer._accelerate import accelerate

__all__ = ["accelerate"]


def __getattr__(name: str) -> Any:
    if name != "accelerate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use: this package is imported whenever plugins are listed, and that needs torch.
    from ds_infer._accelerate import accelerate

    return accelerate
