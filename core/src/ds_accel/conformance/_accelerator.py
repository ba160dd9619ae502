"""Checks of an accelerator. Tensors go on `device`, which is the host in a simulation."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch
from torch import Tensor

from ds_accel.accelerator import Accelerator
from ds_accel.conformance._results import require


def _slow_ones(device: torch.device) -> Tensor:
    """Ones that take a device long enough to expose a missing wait."""
    return _ones_by_products(device, 128 if device.type == "cpu" else _slow_side(device))


def _ones_by_products(device: torch.device, side: int) -> Tensor:
    result = torch.ones(side, side, device=device)
    mean = result / side
    for _ in range(8):
        result = result @ mean
    return result


@functools.cache
def _slow_side(device: torch.device) -> int:
    """What suits a GPU would take a slow device minutes."""
    for side in (512, 1024, 2048):
        _ones_by_products(device, side)[0, 0].item()  # the first may have to compile
        start = time.perf_counter()
        _ones_by_products(device, side)[0, 0].item()
        if time.perf_counter() - start > 0.02:
            return side
    return 4096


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


def _host_copies(accelerator: Accelerator, device: torch.device) -> None:
    """As offload makes them: to and from slices of pinned memory, with an event to wait for."""
    values = torch.arange(1.0, 2**20 + 1)
    slots = torch.zeros(2, len(values))
    slot = (slots if device.type == "cpu" else accelerator.pin_memory(slots))[1]
    overlaps, side = accelerator.supports_async_host_copies(), accelerator.Stream()
    with accelerator.stream(side):
        slot.copy_(values.to(device) * _slow_ones(device)[0, 0], non_blocking=overlaps)
        (arrival := accelerator.Event()).record()
    arrival.synchronize()
    require(torch.equal(slot, values), "an event ended before the copy to the host that it follows")
    with accelerator.stream(side):
        returned = torch.empty_like(slot, device=device).copy_(slot, non_blocking=overlaps)
    accelerator.wait_for(side, returned)
    require(torch.equal(returned.cpu(), values), "a copy from pinned memory did not arrive")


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


def _buckets(accelerator: Accelerator, device: torch.device) -> None:
    sizes = list(range(4097))
    buckets = list(map(accelerator.bucket, sizes))
    if not accelerator.compiles_each_shape():
        require(buckets == sizes, "sizes are padded, though new shapes cost nothing")
        return
    require(buckets == sorted(buckets), "a larger size has a smaller bucket")
    for size, bucket in enumerate(buckets):
        require(size <= bucket <= 2 * size, f"a size of {size} has a bucket of {bucket}")
        require(accelerator.bucket(bucket) == bucket, f"the bucket {bucket} is padded again")
    require(len(set(buckets)) <= 64, f"sizes up to 4096 have {len(set(buckets))} buckets")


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
    "host copies": _host_copies,
    "timers": _timers,
    "throttle": _throttle,
    "buckets": _buckets,
    "random numbers": _random_numbers,
}
