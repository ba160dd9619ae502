"""Running a group's collectives one at a time, in the order in which they were called.

A collective runs in the caller's thread, which is fastest. Only an asynchronous one that finds a
peer late moves to a background thread, where later ones then queue behind it.
"""

from __future__ import annotations

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, Work

from ds_cpu._shm.calls import MismatchError, Steps

_FINISHED = object()


class ShmWork(Work):
    def __init__(self, outputs: list[Tensor], pending: bool) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._done = threading.Event() if pending else None
        self._signal: torch.futures.Future[Any] | None = torch.futures.Future() if pending else None

    def complete(self, error: BaseException | None) -> None:
        assert self._done and self._signal
        self._error = error
        self._done.set()
        self._signal.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._done and not self._done.wait(timeout.total_seconds() if timeout else None):
            raise DistBackendError(f"ds_shm: the collective did not finish within {timeout}")
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Any:
        if self._signal:  # an error raised by a callback is one that C++ waiters see too
            return self._signal.then(lambda _: self.result())
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._done is None or self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error


class Sequencer:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self.lock = threading.Lock()
        self.backlog: deque[tuple[Steps, ShmWork]] = deque()
        self.failure: str | None = None
        self._on_failure = on_failure
        self._worker: threading.Thread | None = None
        self._queued = threading.Condition(self.lock)

    def submit(self, steps: Steps, outputs: list[Tensor], asynchronous: bool) -> ShmWork:
        with self.lock:
            if not self.backlog and self.advance(steps, to_the_end=not asynchronous):
                return ShmWork(outputs, pending=False)
            work = ShmWork(outputs, pending=True)
            self.backlog.append((steps, work))
            if self._worker is None:
                self._worker = threading.Thread(target=self._serve, name="ds_shm", daemon=True)
                self._worker.start()
                atexit.register(self._finish_at_exit)
            self._queued.notify()
        if threading.current_thread() is self._worker:
            while not work.is_completed():  # a future's callback called us, and may wait for this
                self._run_oldest()
        if not asynchronous:
            work.wait()
        return work

    def advance(self, steps: Steps, to_the_end: bool) -> bool:
        """Whether the collective has finished. Any error but a mismatch ends the group."""
        try:
            while self.failure is None:
                with torch.no_grad():
                    if next(steps, _FINISHED) is _FINISHED:
                        return True
                if not to_the_end:
                    return False
        except MismatchError:
            raise
        except BaseException as error:
            self.fail(str(error).removeprefix("ds_shm: ") or type(error).__name__)
            raise
        raise DistBackendError(f"ds_shm: the group can no longer be used: {self.failure}")

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._on_failure(reason)

    def close(self) -> None:
        """Let queued collectives finish, and end the background thread."""
        with self.lock:
            worker, self._worker = self._worker, None
            self._queued.notify()
        atexit.unregister(self._finish_at_exit)
        if worker and worker is not threading.current_thread():
            worker.join()
        with self.lock:
            self.fail("it destroyed the group")

    def _finish_at_exit(self) -> None:
        """Peers need our part of what is queued, unless we are leaving because of an error."""
        if not hasattr(sys, "last_value"):
            self.close()

    def _serve(self) -> None:
        while True:
            with self.lock:
                self._queued.wait_for(lambda: self.backlog or self._worker is None)
                if not self.backlog:
                    return
            self._run_oldest()

    def _run_oldest(self) -> None:
        steps, work = self.backlog[0]
        failure = None
        try:
            with torch.inference_mode():  # the caller's tensors may have been made in it
                self.advance(steps, to_the_end=True)
        except Exception as error:
            failure = error
        self.backlog.popleft()
        work.complete(failure)
