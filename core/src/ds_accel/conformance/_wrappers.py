"""Checks of the timers and throttles that plugins wrap, one plugin at a time."""

from __future__ import annotations

import copy
from collections.abc import Collection

from ds_accel._discovery import registry
from ds_accel.accelerator import Accelerator
from ds_accel.backpressure import Throttle
from ds_accel.conformance._results import require

CHECKS = {"ds_timer": "timers", "ds_backpressure": "throttle"}


def wrapped_only_by(accelerator: Accelerator, plugins: Collection[str]) -> Accelerator:
    """A copy that no other plugin wraps, so that a fault found is one of theirs."""
    alone = copy.copy(accelerator)
    for cached in ("_timer_strategy", "_throttle_strategy"):
        vars(alone).pop(cached, None)
    alone.wrappers = plugins
    return alone


class _Recorder:
    def __init__(self) -> None:
        self.in_flight: list[object] = []

    def mark(self) -> object:
        self.in_flight.append(mark := object())
        return mark

    def wait(self, mark: object) -> None:
        require(mark in self.in_flight, "the wrapper waits for a mark that the device did not make")
        self.in_flight.remove(mark)


def passes_waits_on(accelerator: Accelerator, plugin: str) -> None:
    """A host never has to wait, so only a stand-in for the device can show a dropped wait."""
    recorder = _Recorder()
    throttle = Throttle(registry().ask("ds_backpressure", None, accelerator, recorder, [plugin]), 2)
    for _ in range(4):
        with throttle:
            require(len(recorder.in_flight) < 2, "the wrapper does not pass waits on to the device")
