"""Having the kernel end the ranks if their launcher is killed, with no process to watch over them.

Each rank connects to a socket of the launcher's, and asks that any event on the connection send
SIGKILL to its process group. The only event there can be is the launcher's end closing.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def offer() -> Iterator[str]:
    """The launcher's end. Yields the address to give to `hold`."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # the kernel picks a name, and no file is left behind
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        try:
            yield listener.getsockname()[1:].decode()
        finally:
            _release(listener)


def _release(listener: socket.socket) -> None:
    """An orderly end spares what ranks left running on purpose, as torchrun does."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, contextlib.suppress(OSError):
            connection.setblocking(False)
            for descriptor in socket.recv_fds(connection, 1, 1)[1]:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
                os.close(descriptor)


def hold(launcher: int, address: str) -> None:
    """The rank's end. It lasts through exec."""
    # This alone covers the rank's own process; the connection adds a wrapper script's children.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
        line.setblocking(False)
        line.connect(f"\0{address}")
        # The copy in transit keeps the connection open, and lets the launcher disarm it.
        socket.send_fds(line, [b"."], [line.fileno()])
        fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpid())  # torchrun makes each rank a group leader
        fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC)
    if not _descends_from(launcher):  # it died before any of this took hold
        signal.raise_signal(signal.SIGKILL)


def _descends_from(ancestor: int) -> bool:
    """Not always as a child: PYTHON_EXEC can put a wrapper in between."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid not in (ancestor, 0):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    return pid == ancestor
