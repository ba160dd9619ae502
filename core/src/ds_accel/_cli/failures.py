"""What a command, or a rank, says when it fails. Imports no torch."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_accel.commands import printable
from ds_accel.errors import DsAccelError

JOURNAL_VARIABLE = "DS_ACCEL_LAUNCH_JOURNAL"  # a file of what this machine's ranks have said
CLOSED_PIPE = 141

_GRACE_SECONDS = 10.0
_PEER_LEFT = re.compile(
    r"ds_shm: .*(died or exited|left the group)"
    r"|gloo.*(closed by peer|reset by peer|broken pipe|socket (unexpectedly )?closed)"
    r"|NCCL.*remote process exited",
    re.IGNORECASE | re.DOTALL,
)
# torch raises a plain RuntimeError for these.
_NO_MEMORY = re.compile(r"can(no|')t allocate memory|not enough memory|std::bad_alloc", re.I)
_SIZE = re.compile(r"(?:allocate|mmap) ([\d.]+) (bytes|[KMGTPE]iB)")


def end_command(name: str, error: Exception) -> int | None:
    """Report the error and return a status, or return None if it deserves a traceback."""
    if isinstance(error, BrokenPipeError):
        _discard_output()
        return CLOSED_PIPE
    if JOURNAL_VARIABLE in os.environ and _peer_left(error):
        message = _outwait_launcher(error)
    elif isinstance(error, DsAccelError):
        message, lack = str(error), _lack_of_memory(error)
        if lack and "memory" not in message.lower():
            message = f"{message} ({lack})"
    elif lack := _lack_of_memory(error):
        message = lack
    else:
        return None
    _once(message, lambda: say(name, message))
    return 1


def end_script(error: BaseException, print_traceback: Callable[[], object]) -> None:
    """The same for a launched script, whose author needs the traceback of its own errors."""
    if isinstance(error, BrokenPipeError) and _output_is_closed():
        _discard_output()
        raise SystemExit(CLOSED_PIPE)
    if _peer_left(error):
        message = _outwait_launcher(error)
        _once(message, lambda: say("launch", message))
    elif isinstance(error, DsAccelError):
        _once(str(error), print_traceback)
    else:
        print_traceback()


def say(name: str, message: str) -> None:
    # One write, so that ranks do not interleave. A message may quote what a stranger's file says.
    sys.stderr.write(f"ds-accel {name}: {printable(message)}\n")
    sys.stderr.flush()


def _output_is_closed() -> bool:
    poll = select.poll()
    poll.register(1, 0)
    return bool(poll.poll(0))


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush again


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _peer_left(error: BaseException) -> bool:
    return any(isinstance(e, RuntimeError) and _PEER_LEFT.search(str(e)) for e in _causes(error))


def _outwait_launcher(error: BaseException) -> str:
    """If the peer failed, the launcher blames it and ends this rank during the wait."""
    time.sleep(_GRACE_SECONDS)
    return f"another rank left early: {' '.join(str(error).split())}"


def _lack_of_memory(error: BaseException) -> str | None:
    for cause in _causes(error):
        if (
            isinstance(cause, MemoryError)
            or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
            or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause)))
            or isinstance(cause, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))
        ):
            asked = _SIZE.search(str(cause))
            detail = f": could not allocate {_size(*asked.groups())}" if asked else ""
            return f"out of memory{detail}"
    return None


def _size(number: str, unit: str) -> str:
    if unit == "bytes":
        for power, prefix in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
            if float(number) >= 2**power:
                return f"{float(number) / 2**power:,.1f} {prefix}iB"
    return f"{number} {unit}"


def _once(message: str, speak: Callable[[], object]) -> None:
    """Speak, unless another rank has said the same since the ranks were last started."""
    key = json.dumps([os.environ.get("TORCHELASTIC_RESTART_COUNT"), message])
    mine = f"{key} {os.environ.get('RANK')}\n"
    with contextlib.ExitStack() as stack:
        try:
            journal = stack.enter_context(Path(os.environ[JOURNAL_VARIABLE]).open("r+"))
            # Held while speaking: a rank that left in silence sooner would get this one ended.
            fcntl.flock(journal, fcntl.LOCK_EX)
            if any(line.startswith(key) and line != mine for line in journal.readlines()):
                return
            journal.write(mine)
        except (KeyError, OSError):
            pass
        speak()
