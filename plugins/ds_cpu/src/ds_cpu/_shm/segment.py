"""One rank's shared memory: an anonymous file that peers open through /proc.

It has no name in any file system, so nothing can be left behind, and /dev/shm's size is no limit.
Only the same user on the same kernel can open it, which is what proves two ranks local.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import io
import mmap
import os
import secrets
import struct
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple

HEADER_BYTES = 4096
BUDGET_BYTES = 16 * 2**20  # for all the groups of one rank

_NOTICE_BYTES = 128
_TOKEN = slice(512, 520)
_FAREWELL = slice(1024, 2048)

_owned: weakref.WeakSet[Segment] = weakref.WeakSet()


class Address(NamedTuple):
    pid: int
    descriptor: int
    token: int
    place: int  # the same for processes that ought to see each other


class Segment:
    def __init__(self, file: io.FileIO, size: int) -> None:
        self._file = file
        self.size = size
        self._memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.pointer = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.close = weakref.finalize(self, _release, self._memory, file)
        self.close.atexit = False  # a background thread may be inside it until the very end

    @classmethod
    def create(cls, size: int) -> Segment:
        """Raises OSError if the memory cannot be had."""
        if size + sum(segment.size for segment in _owned if segment.close.alive) > BUDGET_BYTES:
            raise OSError(errno.ENOMEM, f"its groups already use its {BUDGET_BYTES >> 20} MiB")
        _place()  # if /proc cannot be read, this is the time to find out
        token = secrets.randbits(63)
        file = io.FileIO(os.memfd_create(_name(token), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+")
        try:
            os.fchmod(file.fileno(), 0o600)
            # With every page reserved and the size sealed, no access can end in SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            # The kernel drops this lock when we die, and forked children do not inherit it.
            fcntl.lockf(file, fcntl.LOCK_EX)
            segment = cls(file, size)
        except OSError:
            file.close()
            raise
        segment._memory[_TOKEN] = token.to_bytes(8)
        _owned.add(segment)
        return segment

    @classmethod
    def open(cls, address: Address, size: int) -> Segment | None:
        """A peer's segment, or None if it is elsewhere. Raises OSError if it is out of reach."""
        path = f"/proc/{address.pid}/fd/{address.descriptor}"
        try:
            # On another host the path may be some stranger's file, which must not be opened.
            if _name(address.token) not in os.readlink(path):
                return None
        except OSError:
            if address.place == _place():
                raise
            return None
        file = io.FileIO(path, "r+")
        try:
            segment = cls(file, size)
        except OSError:
            file.close()
            raise
        return segment if segment.address.token == address.token else None

    @property
    def address(self) -> Address:
        token = int.from_bytes(self._memory[_TOKEN])
        return Address(os.getpid(), self._file.fileno(), token, _place())

    def has_posted(self, step: int) -> bool:
        (posted,) = struct.unpack_from("I", self._memory, step % 2 * _NOTICE_BYTES)
        return bool((posted - step) % 2**32 < 2**31)

    def owner_is_gone(self) -> bool:
        try:
            os.lockf(self._file.fileno(), os.F_TEST, 0)
        except OSError:
            return False
        return True

    def leave(self, farewell: str) -> None:
        """Tell the peers that the owner takes no further part, and why."""
        room = _FAREWELL.stop - _FAREWELL.start
        self._memory[_FAREWELL] = farewell.encode()[:room].ljust(room, b"\0")
        fcntl.lockf(self._file, fcntl.LOCK_UN)

    def farewell(self) -> str:
        return self._memory[_FAREWELL].rstrip(b"\0").decode(errors="replace")


@functools.cache
def _place() -> int:
    """This boot of this kernel, and our process namespace in it."""
    boot = uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return (boot.int ^ Path("/proc/self/ns/pid").stat().st_ino) % 2**64


def _name(token: int) -> str:
    return f"ds_shm-{token:016x}"


def _release(memory: mmap.mmap, file: io.FileIO) -> None:
    memory.close()
    file.close()
