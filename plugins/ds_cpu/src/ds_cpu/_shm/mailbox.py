"""Collectives among the ranks of one host: the Python side of shm.c."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p

from torch.distributed import DistBackendError

from ds_cpu import _library
from ds_cpu._shm.calls import Call, Steps
from ds_cpu._shm.segment import HEADER_BYTES, Segment

DONE, WAITING, MISMATCH, UNFINISHED = range(4)

_SLEEP_NS = 50_000_000  # between looks at signals, the deadline and the peers' health
_SPIN_NS = 50_000
_YIELD_NS = 200_000


class _State(ctypes.Structure):
    """`ds_shm` in shm.h."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("kernels", "segments", "rank", "size", "slot_bytes", "spin_ns", "yield_ns", "step"),
            *("peer", "peer_code", "peer_count"),
            *("active", "code", "count", "done", "gathering", "posted", "source", "target"),
        )
    )


def segment_bytes(world_size: int) -> int:
    """Slots that stay in cache, yet give each peer a part that is worth a step."""
    return HEADER_BYTES + 2 * min(max(world_size, 2) * 64 * 1024, 512 * 1024)


class Mailbox:
    """`ranks` are the global ranks that own `segments`; ours is at `index`."""

    def __init__(
        self, segments: list[Segment], ranks: list[int], index: int, crowded: bool
    ) -> None:
        self._segments, self._ranks, self._index = segments, ranks, index
        self._pointers = (c_void_p * len(segments))(*(segment.pointer for segment in segments))
        self._state = _State(
            kernels=_library.kernels(_library.best_variant()),
            segments=ctypes.addressof(self._pointers),
            rank=index,
            size=len(segments),
            slot_bytes=(segments[0].size - HEADER_BYTES) // 2,
            # With more ranks than cores, spinning only keeps the awaited rank off the core.
            spin_ns=0 if crowded else _SPIN_NS,
            yield_ns=_YIELD_NS if crowded else 0,
            step=1,
        )
        self.handle = ctypes.addressof(self._state)
        library = _library.library()
        self._start = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 5)(("ds_shm_start", library))
        self._resume = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)(("ds_shm_resume", library))
        self._creator = os.getpid()

    def run(self, call: Call, source: int, target: int, check: Callable[[], None]) -> Steps:
        yield from self.finish(self._start(self.handle, *call, source, target), check)

    def finish(self, status: int, check: Callable[[], None]) -> Steps:
        """See a started call through. `check` raises when it is time to stop waiting."""
        while status == WAITING:
            yield
            status = self._resume(self.handle, _SLEEP_NS)
            if status == WAITING:
                self._check_peers()
                check()
        state = self._state
        if status == MISMATCH:
            theirs = Call(state.peer_code, state.peer_count)
            rank, peer = self._ranks[self._index], self._ranks[state.peer]
            raise Call(state.code, state.count).mismatch(rank, peer, theirs)
        if status == UNFINISHED:
            raise DistBackendError("ds_shm: an earlier collective was interrupted")

    def late_ranks(self) -> list[int]:
        if not self._state.active:
            return []
        step = self._state.step
        return [
            r for r, s in zip(self._ranks, self._segments, strict=True) if not s.posted_step(step)
        ]

    def leave(self, reason: str) -> None:
        if os.getpid() == self._creator:  # a forked child does not speak for its parent
            self._segments[self._index].leave(reason)

    def close(self) -> None:
        self._state.active = 1  # so that no later call can touch the unmapped memory
        for segment in self._segments:
            segment.close()

    def _check_peers(self) -> None:
        for index, segment in enumerate(self._segments):
            # In this order: a rank may post its last step and then exit in good standing.
            gone = index != self._index and segment.owner_is_gone()
            if gone and not segment.posted_step(self._state.step):
                farewell = segment.farewell()
                fate = f"left the group ({farewell})" if farewell else "died or exited"
                raise DistBackendError(f"ds_shm: rank {self._ranks[index]} {fate}")
