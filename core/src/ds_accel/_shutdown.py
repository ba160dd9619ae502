"""Letting gloo's threads finish before Python shuts down.

A gloo thread frees a collective's tensors after the caller has been woken, and needs the GIL for
that. Python ends any thread that asks for the GIL during shutdown, which aborts a C++ one. So a
rank that exits just after a collective can die of SIGABRT with its work done. Destroying the group
is no cure, since its threads live until the last reference to it goes.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

_GLOO_THREAD = b"pt_gloo_runloop"
_LIMIT_SECONDS = 2.0
_PAUSE_SECONDS = 0.002
# A thread that waits for the GIL is asleep too, but it runs once a pause has freed the GIL.
_QUIET_LOOKS = 3


def wait_for_gloo() -> None:
    deadline, quiet = time.monotonic() + _LIMIT_SECONDS, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline and (states := _gloo_states()):
        quiet = quiet + 1 if states == {b"S"} else 0
        time.sleep(_PAUSE_SECONDS)


def _gloo_states() -> set[bytes]:
    """The scheduler's letters for gloo's threads. S means asleep."""
    states = set()
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            name, _, fields = (thread / "stat").read_bytes().rpartition(b") ")
            if name.endswith(_GLOO_THREAD):
                states.add(fields[:1])
    return states
