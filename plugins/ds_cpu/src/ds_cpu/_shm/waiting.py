"""Waiting for a collective on a thread where a signal handler may raise."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch.distributed import DistBackendError

_CTRL_C_SECONDS = 1.0


Wait = Callable[[Callable[[], None]], None]
"""Waits for a collective, and calls its argument now and then. It must be safe to run again."""


def patiently(wait: Wait, abandon: Callable[[str], None]) -> None:
    try:
        wait(lambda: None)
    except DistBackendError:
        raise
    except BaseException as interruption:
        outlast(interruption, wait, abandon)
        raise


def outlast(interruption: BaseException, wait: Wait, abandon: Callable[[str], None]) -> None:
    """Put a handler's exception off until the collective has ended, as on gloo.

    The program that catches it then has whole tensors and a working group. Ctrl-C is put off for
    only a moment.
    """
    patience = _CTRL_C_SECONDS if isinstance(interruption, KeyboardInterrupt) else float("inf")
    deadline = time.monotonic() + patience

    def give_up() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    try:
        wait(give_up)
    except DistBackendError as error:
        abandon(str(error).removeprefix("ds_shm: "))
    except BaseException:
        abandon(type(interruption).__name__)
