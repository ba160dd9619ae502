"""Timing the ops that a piece of work calls."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ds_accel import _dispatch
from ds_accel._selection import get_accelerator
from ds_accel.contracts import Op
from ds_accel.timing import HostClock

_BINDERS = ("bind", "bind_invariant")


class Profile:
    """It waits for the device around each call, so that no op's time falls to another."""

    def __init__(self, run: Callable[[], object]) -> None:
        self.kernels: dict[str, str] = {}
        self.calls: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self.total = 0.0  # from the first op to the last, which leaves out loading and saving
        self._clock, self._is_inside = HostClock(get_accelerator()), False
        self._start: float | None = None
        with _dispatch.wrapping(self._wrap):
            run()

    @classmethod
    def warm(cls, run: Callable[[], object]) -> Profile:
        """Of a second run, since kernels may compile, and on some devices torch's operators do."""
        run()
        return cls(run)

    def _wrap(self, op: Op, name: str, kernel: Any) -> Any:
        timed = functools.partial(self._timed, op.selector.label, name)
        # An op with no operands has a class for a kernel, whose methods do the work.
        return _Kernel(kernel, timed) if op.operands else lambda *a: _Methods(kernel(*a), timed)

    def _timed(self, op: str, kernel: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if self._is_inside:  # one reference may call another op
                return function(*arguments)
            self._is_inside, start = True, self._clock.mark()
            try:
                return function(*arguments)
            finally:
                self._is_inside, end = False, self._clock.mark()
                self._start = self._start or start
                self.kernels[op], self.total = kernel, end - self._start
                self.calls[op] += 1
                self.seconds[op] += end - start

        return call


class _Methods:
    def __init__(self, inner: Any, timed: Callable[[Any], Any]) -> None:
        self._inner, self._timed = inner, timed

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        return self._timed(member) if hasattr(member, "__self__") else member


class _Kernel(_Methods):
    def __call__(self, *operands: Any) -> Any:
        return self._timed(self._inner)(*operands)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        return (lambda *operands: self._timed(member(*operands))) if name in _BINDERS else member
