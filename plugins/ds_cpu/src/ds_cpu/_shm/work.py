"""The handle of a collective.

torch's C++ holds a Work without holding the Python object that gives it its behaviour. So one that
may be handed to C++ is kept in `_held`, until a later look finds that nothing else refers to it.
`__del__` could tell us sooner, but Python drops a Ctrl-C that lands in one.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, Work

from ds_cpu._internals import compiler_tracks_works, is_shared, untraced
from ds_cpu._shm.waiting import patiently

_LOOKS = 4  # at held works, for each one that is added
_SMALL = 4096  # elements
_SLICE_SECONDS = 0.1

_held: dict[ShmWork, None] = {}


class ShmWork(Work):
    """A collective that has succeeded."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        Work.__init__(self)
        self._outputs: Sequence[Any] = outputs

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        if self in _held:
            if compiler_tracks_works():
                self.synchronize()  # takes it off torch's list of unfinished collectives
            self._loosen()
        return True

    @untraced
    def result(self) -> list[Tensor]:
        outputs = [each() if isinstance(each, weakref.ref) else each for each in self._outputs]
        self.wait()
        if any(output is None for output in outputs):
            raise DistBackendError("ds_shm: the collective's result was taken, and has been freed")
        return outputs  # type: ignore[return-value]

    @untraced
    def get_future(self) -> Any:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> Any:
        return None

    def hold(self) -> ShmWork:
        release_unused(_LOOKS)
        _held[self] = None
        return self

    def _loosen(self) -> None:
        """Large results must not linger until that look, once they have been waited for."""
        if not any(map(_is_large, self._outputs)):
            return
        if is_shared(self):
            self._outputs = [weakref.ref(t) if _is_large(t) else t for t in self._outputs]
        else:
            _held.pop(self, None)


class PendingWork(ShmWork):
    """A collective that another thread completes. No method takes a lock that it could need."""

    def __init__(self, outputs: Sequence[Tensor], abandon: Callable[[str], None]) -> None:
        super().__init__(outputs)
        self._abandon = abandon
        self._error: BaseException | None = None
        self._done = False
        self._latch = threading.Lock()
        self._latch.acquire()
        self.signals: list[torch.futures.Future[Any]] = []

    def complete(self, error: BaseException | None) -> None:
        self._error, self._done = error, True
        self._latch.release()

    def notify(self) -> None:
        """Complete the futures, which runs the user's callbacks."""
        with contextlib.suppress(IndexError):
            while True:
                self.signals.pop(0).set_result(None)

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if not self._done:
            deadline = time.monotonic() + (seconds if seconds > 0 else float("inf"))
            patiently(lambda give_up: self._block(deadline, give_up), self._abandon)
        if not self._done:
            raise DistBackendError(
                f"ds_shm: timed out after {seconds:g} s, and the collective goes on"
            )
        super().wait()
        if self._error:
            raise self._error
        return True

    @untraced
    def get_future(self) -> Any:
        signal: torch.futures.Future[Any] = torch.futures.Future()
        # An error raised by a callback is one that C++ waiters see too.
        future = signal.then(lambda _: self.result())
        self.signals.append(signal)
        if self._done:
            self.notify()
        return future

    @untraced
    def is_completed(self) -> bool:
        return self._done

    @untraced
    def is_success(self) -> bool:
        return self._error is None

    @untraced
    def exception(self) -> Any:
        return self._error

    def _block(self, deadline: float, give_up: Callable[[], None]) -> None:
        # In slices, because a waiter that is interrupted may never pass the latch on.
        while not self._done and (left := deadline - time.monotonic()) > 0:
            if self._latch.acquire(timeout=min(left, _SLICE_SECONDS)):
                self._latch.release()
            else:
                give_up()


def release_unused(limit: int | None = None) -> None:
    for reference in list(map(weakref.ref, list(_held)[:limit])):
        if (work := reference()) is None:
            continue
        was_shared = is_shared(work)
        _held.pop(work, None)
        if not was_shared:
            del work
            work = reference()  # gone, unless the program has it
        if work is not None:
            _held[work] = None  # to the back


def _is_large(output: object) -> bool:
    return isinstance(output, Tensor) and output.numel() > _SMALL
