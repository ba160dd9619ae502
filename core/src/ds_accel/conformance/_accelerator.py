"""Checks of an accelerator. Tensors go on `device`, which is the host in a simulation."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

from ds_accel.accelerator import Accelerator
from ds_accel.conformance._results import require


def _slow_ones(device: torch.device) -> Tensor:
    """Ones that take a device long enough to expose a missing wait."""
    side = 128 if device.type == "cpu" else 4096
    result = torch.ones(side, side, device=device)
    mean = result / side
    for _ in range(8):
        result = result @ mean
    return result


def _basics(accelerator: Accelerator, device: torch.device) -> None:
    require(accelerator.current_device() < accelerator.device_count(), "no device is current")
    require(
        0 < accelerator.available_memory() <= accelerator.total_memory(), "memory figures clash"
    )
    require(accelerator.memory_allocated() <= accelerator.max_memory_allocated(), "peak is too low")
    usable = accelerator.supported_dtypes()
    require(set(accelerator.native_dtypes()) <= set(usable), "a native dtype is not supported")
    for dtype in usable:
        two = torch.ones(2, dtype=dtype, device=device).sum().item()
        require(two == 2, f"{dtype} is listed as supported, but 1 + 1 gives {two}")
    called: list[None] = []
    accelerator.synchronize()
    accelerator.lazy_call(lambda: called.append(None))
    require(called, "lazy_call did not call on a device that is initialised")


def _stream_order(accelerator: Accelerator, device: torch.device) -> None:
    side = accelerator.Stream()
    for value in (1, 2, 3):
        result = torch.zeros(8, device=device)
        accelerator.synchronize()
        with accelerator.stream(side):
            result += _slow_ones(device)[0, :8] * value
        accelerator.wait_for(side, result)
        require(
            (result + 0).tolist() == [value] * 8, "a read overtook the stream that it waited for"
        )
        accelerator.synchronize()


def _timers(accelerator: Accelerator, device: torch.device) -> None:
    timer, elapsed = accelerator.timer(), 0.0
    for _ in range(2):  # the first warms up
        timer.reset()
        accelerator.synchronize()
        start = time.perf_counter()
        with timer.section("work"):
            _slow_ones(device)
        timed = timer.totals()["work"]
        accelerator.synchronize()
        elapsed = time.perf_counter() - start
    # Wide bounds: they are to catch wrong units, and timing only the queueing.
    require(
        elapsed / 30 < timed < elapsed * 2, f"{elapsed:.2g} s of work was timed as {timed:.2g} s"
    )


def _throttle(accelerator: Accelerator, device: torch.device) -> None:
    throttle = accelerator.throttle(2)
    events: list[Any] = []
    for _ in range(6):
        with throttle:
            if not accelerator.handles_memory_backpressure():
                require(all(event.query() for event in events[:-1]), "too much work is in flight")
            _slow_ones(device)
            events.append(accelerator.Event())
            events[-1].record()
    throttle.drain()
    accelerator.synchronize()
    require(all(event.query() for event in events), "work is unfinished after synchronize")


def _random_numbers(accelerator: Accelerator, device: torch.device) -> None:
    def draw() -> list[float]:
        return torch.rand(8, device=device).tolist()

    original = accelerator.get_rng_state()
    try:
        accelerator.manual_seed(5)
        require(accelerator.initial_seed() == 5, "initial_seed is not the seed that was set")
        first, state, second = draw(), accelerator.get_rng_state(), draw()
        accelerator.set_rng_state(state)
        require(first != second == draw(), "restoring the state does not repeat the numbers")
        accelerator.manual_seed(5)
        require(draw() == first, "the same seed gives other numbers")
    finally:
        accelerator.set_rng_state(original)


CASES = {
    "basics": _basics,
    "stream order": _stream_order,
    "timers": _timers,
    "throttle": _throttle,
    "random numbers": _random_numbers,
}
