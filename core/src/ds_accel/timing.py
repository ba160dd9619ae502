"""Timing named sections of work on any device."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ds_accel.accelerator import Accelerator


class TimerStrategy(Protocol):
    """What `ds_timer` returns."""

    def mark(self) -> Any:
        """Note the point that the current stream's work has been queued up to."""

    def reached(self, mark: Any) -> bool:
        """Whether the device has passed the mark. Never blocks."""

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two marks, waiting for them if need be."""


class HostClock:
    """The host's clock. An asynchronous device is drained first, or only queueing would count."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def mark(self) -> float:
        if not self._accelerator.is_synchronized_device():
            self._accelerator.synchronize()
        return time.perf_counter()

    def reached(self, mark: float) -> bool:
        return True

    def seconds(self, start: float, end: float) -> float:
        return end - start


class DeviceEvents:
    """Events on the current stream, which cost no synchronize."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def mark(self) -> Any:
        event = self._accelerator.Event(enable_timing=True)
        event.record()
        return event

    def reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds(self, start: Any, end: Any) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


class Timer:
    """Adds up the time in named sections: `with timer.section("forward"): ...`."""

    def __init__(self, strategy: TimerStrategy) -> None:
        self._strategy = strategy
        self._unread: deque[tuple[str, Any, Any]] = deque()
        self._totals: dict[str, float] = {}

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        start = self._strategy.mark()
        try:
            yield
        finally:
            self._unread.append((name, start, self._strategy.mark()))
            # Reading what has finished keeps the backlog as short as the device's queue.
            while self._unread and self._strategy.reached(self._unread[0][2]):
                self._read_oldest()

    def totals(self) -> dict[str, float]:
        """Seconds by section. This is the only call that waits for the device."""
        while self._unread:
            self._read_oldest()
        return dict(self._totals)

    def reset(self) -> None:
        self._unread.clear()
        self._totals.clear()

    def _read_oldest(self) -> None:
        name, start, end = self._unread.popleft()
        self._totals[name] = self._totals.get(name, 0.0) + self._strategy.seconds(start, end)
