"""DeepSpeed's own accelerators, which answer whatever a ds-accel plugin has no word for."""

from __future__ import annotations

import inspect
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def open_stock(device_type: str, base: type) -> Any:
    """DeepSpeed's accelerator for this device type, or None if it knows of none."""
    name = f"deepspeed.accelerator.{device_type}_accelerator"
    if find_spec(name) is None:
        return None
    classes = inspect.getmembers(import_module(name), inspect.isclass)
    return next(kind for _, kind in classes if issubclass(kind, base) and kind is not base)()
