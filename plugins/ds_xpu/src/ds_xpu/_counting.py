"""Counting GPUs without starting the runtime, which would spoil a later fork.

torch 2.11 always starts it to count them, and later releases do where Level Zero cannot say.
"""

from __future__ import annotations

import functools
import os
import signal
import warnings

_SECONDS = 60


def in_a_child() -> int | None:
    """None if the child could not count them."""
    return _count(os.environ.get("ZE_AFFINITY_MASK"))


@functools.cache
def _count(mask: str | None) -> int | None:
    import torch

    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads; the alarm covers that
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS)
            os.write(writing, b"%d" % torch.xpu.device_count())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return int(answer) if answer else None
