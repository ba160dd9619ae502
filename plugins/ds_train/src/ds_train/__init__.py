"""Training on any ds-accel device: ZeRO stages 0-3, checkpoints, export and optimizers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_train._checkpoint.folder import CheckpointError
    from ds_train._checkpoint.saving import load_checkpoint, save_checkpoint
    from ds_train._export.exporting import export
    from ds_train._fuse.install import fuse
    from ds_train._lean.optimizer import LeanAdamW
    from ds_train._offload import CPUAdam, CPULeanAdamW
    from ds_train._onebit.adam import OneBitAdam
    from ds_train._onebit.backend import CompressedBackend
    from ds_train._onebit.lamb import OneBitLamb
    from ds_train._onebit.zero_one import ZeroOneAdam
    from ds_train._zero.prepare import prepare

__all__ = [
    "CPUAdam",
    "CPULeanAdamW",
    "CheckpointError",
    "CompressedBackend",
    "LeanAdamW",
    "OneBitAdam",
    "OneBitLamb",
    "ZeroOneAdam",
    "export",
    "fuse",
    "load_checkpoint",
    "prepare",
    "save_checkpoint",
]

# Loaded on first use: this package is imported whenever plugins are listed, and these need torch.
_HOMES = {
    "CPUAdam": "_offload",
    "CPULeanAdamW": "_offload",
    "CheckpointError": "_checkpoint.folder",
    "CompressedBackend": "_onebit.backend",
    "LeanAdamW": "_lean.optimizer",
    "OneBitAdam": "_onebit.adam",
    "OneBitLamb": "_onebit.lamb",
    "ZeroOneAdam": "_onebit.zero_one",
    "export": "_export.exporting",
    "fuse": "_fuse.install",
    "load_checkpoint": "_checkpoint.saving",
    "prepare": "_zero.prepare",
    "save_checkpoint": "_checkpoint.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
