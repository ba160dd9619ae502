"""One PyTorch program, fast on any vendor's device.

Importing this package imports no torch and probes nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_accel._selection import get_accelerator
from ds_accel.errors import (
    ConfigurationError,
    DeviceError,
    DsAccelError,
    FallbackWarning,
    KernelError,
    PluginWarning,
)
from ds_accel.hookspecs import hookimpl
from ds_accel.offers import Command, DeviceOffer, KernelOffer, Probe, Request

if TYPE_CHECKING:
    from ds_accel.accelerator import Accelerator

__version__ = "0.1.0"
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
    "PluginWarning",
    "Probe",
    "Request",
    "get_accelerator",
    "hookimpl",
]


def __getattr__(name: str) -> type[Accelerator]:
    if name == "Accelerator":  # needs torch, so it loads on first use
        from ds_accel.accelerator import Accelerator

        return Accelerator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
