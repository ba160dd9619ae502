"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ds_accel.private_api import require

FOR_FUSED_ADAM = ("_fused_adam_", "_fused_adamw_", "_foreach_norm", "_foreach_mul", "_foreach_add_")


def fused_functions() -> SimpleNamespace:
    """By their names without the underscores. If one is missing, the kernel is skipped."""
    return SimpleNamespace(
        **{name.strip("_"): require(f"torch:{name}", "xpu-torch-fused") for name in FOR_FUSED_ADAM}
    )


def lazy_call(module: Any, function: Callable[[], object]) -> None:
    """Where the device's module cannot put the call off, it is made now."""
    home = module if hasattr(module, "_lazy_call") else getattr(module, "lazy_init", None)
    getattr(home, "_lazy_call", lambda _: function())(function)
