"""Waiting for a collective on a thread where a signal handler may raise."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch.distributed import DistBackendError

_CTRL_C_SECONDS = 1.0


def patiently(wait: Callable[[Callable[[], None]], None], abandon: Callable[[str], None]) -> None:
    """Run `wait`, which must call its argument now and then, and must be safe to run again.

    A handler's exception is put off until the collective has ended, as on gloo, so the program
    that catches it has whole tensors and a working group. Ctrl-C is put off for only a moment.
    """
    try:
        wait(lambda: None)
    except DistBackendError:
        raise
    except BaseException as interruption:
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
        raise
