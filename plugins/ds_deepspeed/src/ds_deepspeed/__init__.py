"""Makes the selected ds-accel plugin DeepSpeed's accelerator.

Call `install()` before DeepSpeed is imported, or start Python with `DS_ACCEL_DEEPSPEED=1`.
"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

from ds_deepspeed import _hook

__all__ = ["install", "is_active"]


def install() -> None:
    """Arrange for `import deepspeed` to use ds-accel, here and in the processes started later."""
    from ds_accel import ConfigurationError

    if is_active():
        return
    if "deepspeed" in sys.modules:
        raise ConfigurationError(
            "DeepSpeed is already imported, and has bound its own kernels. Call "
            "ds_deepspeed.install() before anything imports it, or start Python with "
            f"{_hook.VARIABLE}=1"
        )
    if find_spec("deepspeed") is None:
        raise ConfigurationError(f"DeepSpeed is not installed: pip install '{_hook.KNOWN_GOOD}'")
    os.environ[_hook.VARIABLE] = "1"
    _hook.arm()


def is_active() -> bool:
    """Whether DeepSpeed has been imported, and runs on ds-accel."""
    return _hook.HOOK.applied
