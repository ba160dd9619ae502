"""Exchanges among the ranks of one host: the Python side of shm.c."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable, Sequence
from ctypes import c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor
from torch.distributed import DistBackendError

from ds_cpu import _library
from ds_cpu._shm import staging
from ds_cpu._shm.calls import Exchange, Terms
from ds_cpu._shm.segment import HEADER_BYTES, Segment
from ds_cpu._structures import structure

DONE, WAITING, MISMATCH, BUSY, OVERLAP, CLOSED = range(6)

# ctypes passes an array for less than it takes to pass a structure.
_CALL = structure("ds_call").paths
Call: Any = c_int64 * len(_CALL)
_GROUP, SOURCE, TARGET, _SENDS, _RECEIVES, STATUS, _PEER, PATIENCE = map(
    _CALL.index, ("group", "source", "target", "sends", "receives", "status", "peer", "patience_ns")
)
_OURS, _THEIRS = (
    slice(_CALL.index(f"{side}.code"), _CALL.index(f"{side}.digest") + 1)
    for side in ("terms", "theirs")
)

Check = Callable[[], None]
"""Called again and again while waiting. It raises when it is time to give up."""

_SLEEP_NS = 50_000_000  # between looks at signals
_CHECK_SECONDS = 0.04  # between looks at the deadline and the peers' health
_SPIN_NS = 50_000
_YIELD_NS = 200_000


class _State(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in structure("ds_shm").paths)


def segment_bytes(world_size: int) -> int:
    """Slots that stay in cache, yet give each peer a part that is worth a step."""
    return HEADER_BYTES + _slots(world_size) * min(max(world_size, 2) * 64 * 1024, 512 * 1024)


def _slots(world_size: int) -> int:
    return 1 if world_size == 2 else 2


class Started:
    """A call that native code may be working on, and the memory that must outlive it."""

    def __init__(self, call: Any, exchange: Exchange, tables: object = None) -> None:
        self.call, self.exchange, self._tables = call, exchange, tables
        self._memory: list[tuple[Any, int]] = []

    def pin(self) -> None:
        """Before the caller gets to run: it may give a tensor other memory, or resize this."""
        tensors = (*self.exchange.sources, *self.exchange.targets)
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._memory = [(storage, storage.data_ptr()) for storage in storages]

    def check_memory(self) -> None:
        if any(storage.data_ptr() != address for storage, address in self._memory):
            raise DistBackendError("ds_shm: a tensor was freed or resized during its collective")


class Mailbox:
    """`ranks` are the global ranks that own `segments`; ours is at `index`."""

    def __init__(
        self, segments: list[Segment], ranks: list[int], index: int, crowded: bool
    ) -> None:
        self._segments, self._ranks, self._index = segments, ranks, index
        self.size = len(ranks)
        if segments:
            addresses = [segment.pointer for segment in segments]
            slot_bytes = (segments[0].size - HEADER_BYTES) // _slots(self.size)
        else:  # a rank that is alone posts notices to itself, and fills no slot
            self._header = ctypes.create_string_buffer(HEADER_BYTES)
            addresses, slot_bytes = [(ctypes.addressof(self._header) | 127) + 1], 2**40
        self._pointers = (c_void_p * self.size)(*addresses)
        library = _library.library()
        self._state = _State(
            reduce=ctypes.cast(library[f"ds_reduce_{_library.best_variant()}"], c_void_p).value,
            segments=ctypes.addressof(self._pointers),
            rank=index,
            size=self.size,
            slot_bytes=slot_bytes,
            # With more ranks than cores, spinning only keeps the awaited rank off the core.
            spin_ns=0 if crowded else _SPIN_NS,
            yield_ns=_YIELD_NS if crowded else 0,
            step=1,
        )
        self._handle = ctypes.addressof(self._state)
        self.start = library.ds_shm_start
        self._resume = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 3)(("ds_shm_resume", library))
        self._close = ctypes.CFUNCTYPE(None, c_void_p)(("ds_shm_close", library))

    def blank_call(self, terms: Terms) -> Any:
        call = Call()
        call[_GROUP], call[_OURS], call[STATUS] = self._handle, terms, BUSY  # it has not begun
        return call

    def prepare(self, staged: Exchange) -> Started:
        call, tables = self.blank_call(staged.terms), []
        for tensors, sizes, whole, pieces in (
            (staged.sources, staged.sent, SOURCE, _SENDS),
            (staged.targets, staged.received, TARGET, _RECEIVES),
        ):
            if sizes is not None or len(tensors) > 1:
                tables.append(_spans(tensors, sizes))
                call[pieces] = ctypes.addressof(tables[-1])
            elif tensors:
                call[whole] = tensors[0].data_ptr()
        return Started(call, staged, tables)

    def run(self, staged: Exchange, check: Check) -> None:
        """Carry out an exchange, after any that is in progress."""
        started = self.prepare(staged)
        started.pin()
        while (status := self.start(started.call)) == BUSY:
            self.drain(check)
        if status == OVERLAP:
            self.run(staging.with_own_sources(staged), check)
        elif status == CLOSED:
            _closed(check)
        elif status != DONE:
            self.finish(started, check)

    def finish(self, started: Started, check: Check) -> None:
        """See a started call through. If this raises anything but a mismatch, close the mailbox."""
        call = started.call
        if self._wait(call, check, started.check_memory) == MISMATCH:
            ours, rank = Terms(*call[_OURS]), self._ranks[self._index]
            if call[_PEER] < 0:
                raise ours.imbalance()
            raise ours.mismatch(rank, self._ranks[call[_PEER]], Terms(*call[_THEIRS]))

    def drain(self, check: Check) -> None:
        """Finish another thread's call. A signal handler may be keeping that thread from it."""
        self._wait(None, check, lambda: None)

    def is_busy(self) -> bool:
        return bool(self._state.active)

    def late_ranks(self) -> list[int]:
        step = self._state.step
        if not self.is_busy():
            return []
        pairs = zip(self._ranks, self._segments, strict=False)
        return [rank for rank, segment in pairs if not segment.has_posted(step)]

    def leave(self, reason: str) -> None:
        """Stop for good, and tell the peers why."""
        self._close(self._handle)
        if self._segments:
            self._segments[self._index].leave(reason)

    def disown(self) -> None:
        """In a forked child, which must neither post nor speak for its parent."""
        self._state.closed, self._state.locked = 1, 0
        self._segments = []

    def release(self) -> None:
        """Give back the memory, after `leave`."""
        for segment in self._segments:
            segment.close()

    def _wait(self, call: Any, check: Check, check_memory: Check) -> int:
        checked = time.monotonic()
        while True:
            check_memory()
            step = self._state.step
            status: int = self._resume(self._handle, call, _SLEEP_NS)
            if status == CLOSED:
                _closed(check)
            if status != WAITING:
                return status
            # A peer that has just woken us would fall asleep in its turn while we looked.
            if time.monotonic() - checked > _CHECK_SECONDS:
                checked = time.monotonic()
                with contextlib.suppress(ValueError):  # the segments were closed meanwhile
                    self._check_peers(step)
                    check()

    def _check_peers(self, step: int) -> None:
        for index, segment in enumerate(self._segments):
            # In this order: a rank may post its last step and then exit in good standing.
            gone = index != self._index and segment.owner_is_gone()
            if gone and not segment.has_posted(step) and self.is_busy():
                farewell = segment.farewell()
                fate = f"left the group ({farewell})" if farewell else "died or exited"
                raise DistBackendError(f"ds_shm: rank {self._ranks[index]} {fate}")


def _closed(check: Check) -> None:
    check()  # it knows the reason
    raise DistBackendError("ds_shm: the group can no longer be used")


def _spans(tensors: Sequence[Tensor], sizes: Sequence[int] | None) -> Any:
    if sizes is None or len(tensors) > 1:
        spans = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    else:
        starts = itertools.accumulate(sizes, initial=tensors[0].data_ptr())
        spans = list(zip(starts, sizes, strict=False))
    return (c_int64 * (2 * len(spans)))(*itertools.chain.from_iterable(spans))
