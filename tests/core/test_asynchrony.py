"""timer(), throttle() and wait_for() on a device whose work really runs later."""

import threading
import time
from unittest import mock

import pytest
import torch

import ds_accel
from support.simulated import simulated_accelerator


@pytest.fixture
def device():
    with simulated_accelerator() as accelerator:
        yield accelerator


@pytest.mark.parametrize(("waits", "seen"), [(True, 1.0), (False, 0.0)])
def test_wait_for_orders_streams_and_without_it_the_read_is_stale(device, waits, seen):
    data, read, gate = torch.zeros(1), [], threading.Event()
    producer = device.Stream()
    producer.launch(gate.wait)
    producer.launch(lambda: data.fill_(1))
    if waits:
        device.wait_for(producer, data)
    assert device.module.host_waits == 0
    consumed = threading.Event()
    device.module.launch(lambda: (read.append(float(data)), consumed.set()))
    consumed.wait(0.1 if waits else 30)
    gate.set()
    device.synchronize()
    assert read == [seen]


def test_wait_for_keeps_device_memory_from_being_reused(device):
    tensor = mock.Mock(device=torch.device("meta"))
    device.wait_for(device.Stream(), tensor)
    tensor.record_stream.assert_called_once_with(device.current_stream())


def deepest_queue(device, limit):
    """Queue 20 pieces on a device that starts late, and see how many were ever in flight."""
    gate, live, deepest = threading.Event(), set(), 0
    device.module.launch(lambda: gate.wait(0.3))
    throttle = device.throttle(limit)
    for piece in range(20):
        with throttle:
            live.add(piece)
            deepest = max(deepest, len(live))
            device.module.launch(lambda piece=piece: live.remove(piece))
    gate.set()
    throttle.drain()
    return deepest, live


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (3, 3), (1000, 20)])
def test_the_throttle_bounds_work_in_flight(device, limit, expected):
    assert deepest_queue(device, limit) == (expected, set())


def test_a_device_that_handles_both_is_never_made_to_wait():
    facts = {"handles_memory_backpressure": True, "resolves_data_dependency": True}
    with simulated_accelerator(**facts) as device:
        deepest_queue(device, 1)
        device.wait_for(device.Stream())
        assert device.module.host_waits == device.module.stream_waits == 0


@pytest.mark.parametrize("limit", [0, -1, 1.5, None])
def test_a_bad_limit_raises(device, limit):
    with pytest.raises(ValueError, match="limit"):
        device.throttle(limit)


def test_event_timers_measure_the_device_and_never_wait_in_the_loop(device):
    timer, gate = device.timer(), threading.Event()
    device.module.launch(gate.wait)
    for _ in range(5):
        with timer.section("work"):
            device.module.launch(lambda: time.sleep(0.01))
    assert device.module.host_waits == 0
    gate.set()
    assert timer.totals()["work"] >= 0.05
    timer.reset()
    assert timer.totals() == {}


def test_finished_events_do_not_pile_up(device):
    timer = device.timer()
    for _ in range(50):
        with timer.section("work"):
            pass
        device.synchronize()
    assert len(timer._unread) <= 1


def test_host_timers_drain_an_asynchronous_device():
    with simulated_accelerator(use_host_timers=True) as device:
        timer = device.timer()
        with timer.section("work"):
            device.module.launch(lambda: time.sleep(0.05))
        assert timer.totals()["work"] >= 0.05


STRATEGY = """
    class Fixed:
        waits = []
        def __init__(self, value): self.value = value
        def mark(self): return self.value
        def reached(self, mark): return True
        def seconds(self, start, end): return self.value
        def wait(self, mark): self.waits.append(mark)
"""


def test_only_the_owner_answers_and_anyone_may_wrap(site):
    owner = """
    @hookimpl
    def ds_devices():
        return [DeviceOffer(name="card", device_type="cpu", probe=Probe.ready)]
    @hookimpl
    def ds_timer(): return Fixed(3)
    @hookimpl
    def ds_backpressure(accelerator): return Fixed(accelerator.name)
    """
    profiler = """
    wrapped = []
    @hookimpl(wrapper=True)
    def ds_timer(accelerator):
        inner = yield
        wrapped.append(type(inner).__name__)
        return Fixed(2 * getattr(inner, "value", 50))
    """
    site.install("owner", STRATEGY + owner)
    site.install("profiler", STRATEGY + profiler)
    for name, expected in [("card", 6), ("cpu", 100), ("card", 6)]:
        timer = ds_accel.get_accelerator(name).timer()
        with timer.section("work"):
            pass
        assert timer.totals() == {"work": expected}
        throttle = ds_accel.get_accelerator(name).throttle(1)
        with throttle:
            pass
        throttle.drain()
    assert __import__("test_profiler").wrapped == ["Fixed", "HostClock"]
    assert __import__("test_owner").Fixed.waits == ["card", "card"]
