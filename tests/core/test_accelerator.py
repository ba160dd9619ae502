from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ds_accel
from ds_accel import Accelerator, DeviceError
from ds_accel.host import HostAccelerator
from support.processes import run_python


@pytest.fixture(params=["core", "plugin"])
def host(request):
    kind = HostAccelerator if request.param == "core" else type(ds_accel.get_accelerator("cpu"))
    return kind("cpu", "cpu")


class Masked(Accelerator):
    def visible_devices_envs(self):
        return ["CARDS", "TILES"]


def narrowed(parent, ids):
    env = {} if parent is None else {"CARDS": parent, "TILES": parent}
    Masked("masked", "cpu").set_visible_devices_envs(env, ids)
    assert env["CARDS"] == env["TILES"]
    return env["CARDS"]


def test_the_host_declares_all_five_facts(host):
    assert host.is_synchronized_device() and host.use_host_timers()
    assert host.resolves_data_dependency() and host.handles_memory_backpressure()
    assert not host.compiles_each_shape() and (host.bucket(5), host.bucket(5, 64)) == (5, 64)


def test_a_graph_is_captured_on_a_stream_of_the_current_device():
    accelerator = Accelerator("cards", "cpu")
    accelerator.module = driver = mock.Mock(spec=["Stream", "graph"])
    accelerator.capture_graph("work")
    driver.graph.assert_called_once_with("work", stream=driver.Stream.return_value)


def test_devices(host):
    assert (host.device_count(), host.current_device()) == (1, 0)
    assert host.device() == torch.ones(1).device
    assert host.on_accelerator(torch.ones(1))
    with pytest.raises(ValueError, match="out of range"):
        host.set_device(1)


def test_host_streams_and_events_work(host):
    stream, start, end = host.Stream(), host.Event(enable_timing=True), host.Event(True)
    with pytest.raises(DeviceError, match="recorded"):
        start.elapsed_time(end)
    with host.stream(stream):
        start.record()
        stream.record_event(end)
    host.wait_for(stream, torch.ones(1))
    host.current_stream().wait_event(end)
    host.synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_rng_state_round_trips(host):
    host.manual_seed(7)
    state, first = host.get_rng_state(), torch.rand(4)
    host.set_rng_state(state)
    assert torch.equal(torch.rand(4), first)
    assert host.initial_seed() == 7


def test_memory_figures_follow_an_allocation(host):
    host.reset_peak_memory_stats()
    before = host.memory_allocated()
    block = torch.ones(2**25)
    assert host.memory_allocated() - before > 0.9 * block.nbytes
    del block
    assert host.max_memory_allocated() - host.memory_allocated() > 2**26
    host.reset_peak_memory_stats()
    assert host.max_memory_allocated() - host.memory_allocated() < 2**24
    assert 0 < host.available_memory() <= host.total_memory()


def test_memory_figures_without_a_peak_or_its_reset_as_under_gvisor(monkeypatch):
    host, read = HostAccelerator("cpu", "cpu"), Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda *a, **k: read(*a, **k).replace("VmHWM", "Other"))
    monkeypatch.setattr(Path, "write_text", mock.Mock(side_effect=FileNotFoundError))
    torch.ones(2**25)
    assert host.max_memory_allocated() - host.memory_allocated() > 2**26
    host.reset_peak_memory_stats()
    assert 0 <= host.max_memory_allocated() - host.memory_allocated() < 2**24


def test_the_rest_of_the_host(host):
    tensor, called = torch.ones(2), []
    assert host.pin_memory(tensor) is tensor and host.is_pinned(tensor)
    assert {torch.float32} <= set(host.native_dtypes()) <= set(host.supported_dtypes())
    host.lazy_call(lambda: called.append(1))
    assert called == [1]
    assert not host.supports_graphs()
    with pytest.raises(DeviceError, match="graphs"):
        host.create_graph()
    with torch.profiler.profile() as profile, host.profiler_range("ours"):
        tensor.sum()
    assert "ours" in [event.name for event in profile.events()]


def test_compile_backend(host):
    assert host.get_compile_backend() == "inductor"
    host.set_compile_backend("eager")
    with pytest.raises(ValueError, match=r"'eagre'.*eager.*inductor"):
        host.set_compile_backend("eagre")
    assert host.get_compile_backend() == "eager"


def test_opening_changes_no_torch_setting():
    done = run_python("""
        import os, torch, ds_accel
        def settings():
            return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(),
                    torch.get_rng_state().tolist(), dict(os.environ))
        before = settings()
        ds_accel.get_accelerator("cpu")
        print(settings() == before)
    """)
    assert done.stdout == "True\n"


@pytest.mark.parametrize(
    ("parent", "ids", "expected"),
    [
        ("4,5,6,7", [0, 2], "4,6"),
        (None, [3, 1], "3,1"),
        ("GPU-aa, MIG-bb", [1], "MIG-bb"),
        ("0.0,0.1", ["0.1", 0], "0.1,0.0"),
        ("4,5", [], ""),
    ],
)
def test_a_selection_is_relative_to_the_parent(parent, ids, expected):
    assert narrowed(parent, ids) == expected


@pytest.mark.parametrize(
    ("parent", "ids"),
    [
        *[("4,5", ids) for ids in ([2], [-1], ["0"], [0, "4"], [0.0], [True], "01")],
        *[("", [0]), ("-1", [0]), (None, [-1]), (None, ["0,1"])],
    ],
)
def test_a_bad_selection_raises(parent, ids):
    with pytest.raises((ValueError, TypeError)):
        narrowed(parent, ids)


def test_a_failed_selection_changes_nothing():
    env = {"CARDS": "1,2,3", "TILES": "1"}
    with pytest.raises(ValueError, match="TILES=1"):
        Masked("masked", "cpu").set_visible_devices_envs(env, [2])
    assert env == {"CARDS": "1,2,3", "TILES": "1"}


@given(st.permutations(range(6)), st.permutations(range(4)))
def test_selections_compose(outer, inner):
    parent = "a,b,c,d,e,f"
    assert narrowed(narrowed(parent, outer), inner) == narrowed(parent, [outer[i] for i in inner])
