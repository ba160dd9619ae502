"""One PyTorch program, fast on any vendor's device.

Importing this package imports no torch and probes nothing.
"""

from __future__ import annotations

import atexit
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ds_accel._selection import get_accelerator
from ds_accel._shutdown import wait_for_gloo as _wait_for_gloo
from ds_accel.errors import (
    ConfigurationError,
    DeviceError,
    DsAccelError,
    FallbackWarning,
    KernelError,
    PluginWarning,
    UnsupportedError,
)
from ds_accel.hookspecs import hookimpl
from ds_accel.offers import Command, DeviceOffer, KernelOffer, OpOffer, Probe, Request

if TYPE_CHECKING:
    from ds_accel.accelerator import Accelerator
    from ds_accel.contracts import Op

__version__ = "0.2.0"
__all__ = [
    "Accelerator",
    "Command",
    "ConfigurationError",
    "DeviceError",
    "DeviceOffer",
    "DsAccelError",
    "FallbackWarning",
    "KernelError",
    "KernelOffer",
    "Op",
    "OpOffer",
    "PluginWarning",
    "Probe",
    "Request",
    "UnsupportedError",
    "get_accelerator",
    "hookimpl",
]

# Registered this early, it runs after the exit handlers that may still use a group.
atexit.register(_wait_for_gloo)


def __getattr__(name: str) -> Any:
    home = {"Accelerator": "accelerator", "Op": "contracts"}.get(name)  # these need torch
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{home}"), name)
