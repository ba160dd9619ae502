"""Keeping the host from queueing work, and the memory that it holds, without bound."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ds_accel.accelerator import Accelerator


class ThrottleStrategy(Protocol):
    """What `ds_backpressure` returns."""

    def mark(self) -> Any:
        """Note the end of one piece of work on the current stream."""

    def wait(self, mark: Any) -> None:
        """Block the host until that piece no longer holds memory."""


class NoBackpressure:
    """For devices whose runtime bounds its own queue."""

    def mark(self) -> None:
        return None

    def wait(self, mark: None) -> None:
        return None


class EventBackpressure:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def mark(self) -> Any:
        event = self._accelerator.Event()
        event.record()
        return event

    def wait(self, mark: Any) -> None:
        if not mark.query():
            mark.synchronize()


class Throttle:
    """Each `with throttle:` block is one piece of work; at most `limit` are ever in flight."""

    def __init__(self, strategy: ThrottleStrategy, limit: int) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a whole number of at least 1, not {limit!r}")
        self._strategy = strategy
        self._limit = limit
        self._in_flight: deque[Any] = deque()

    def __enter__(self) -> None:
        self._wait_until(self._limit - 1)

    def __exit__(self, *exception: object) -> None:
        self._in_flight.append(self._strategy.mark())

    def drain(self) -> None:
        self._wait_until(0)

    def _wait_until(self, remaining: int) -> None:
        while len(self._in_flight) > remaining:
            self._strategy.wait(self._in_flight.popleft())
