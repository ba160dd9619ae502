"""The plugin over a fake `torch.xpu`, and its build cache."""

import os
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ds_accel
from ds_accel.timing import DeviceEvents, HostClock
from ds_xpu import _plugin, _toolchain
from ds_xpu._accelerator import XpuAccelerator
from support import simulated
from support.ranks import run_ranks


@pytest.fixture
def xpu():
    accelerator = XpuAccelerator("xpu", "xpu")
    accelerator.module = simulated.Driver()
    yield accelerator
    accelerator.module.close()


@pytest.mark.skipif(bool(torch.version.xpu), reason="this torch has XPU")
def test_without_the_hardware_it_says_why():
    with pytest.raises(ds_accel.DeviceError, match=r"absent: torch .* was built without XPU"):
        ds_accel.get_accelerator("xpu")


def test_event_timers_where_the_runtime_has_them(xpu):
    assert not xpu.use_host_timers()
    assert isinstance(xpu.timer()._strategy, DeviceEvents)


def test_host_timers_otherwise(xpu, monkeypatch):
    def unsupported(self, end):
        raise NotImplementedError("elapsed_time is not supported")

    monkeypatch.setattr(simulated.Event, "elapsed_time", unsupported)
    assert xpu.use_host_timers() and not xpu.is_synchronized_device()
    assert isinstance(xpu.timer()._strategy, HostClock)


def test_lazy_call_in_both_of_its_locations(xpu):
    old, new = [], []
    xpu.module.lazy_init = SimpleNamespace(_lazy_call=old.append)
    xpu.lazy_call(print)
    xpu.module._lazy_call = new.append
    xpu.lazy_call(len)
    assert (old, new) == ([print], [len])


def test_facts_and_tiles(xpu):
    assert not (xpu.resolves_data_dependency() or xpu.handles_memory_backpressure())
    assert xpu.communication_backend_name() == "xccl"
    env = {"ZE_AFFINITY_MASK": "0.0,0.1"}
    xpu.set_visible_devices_envs(env, [1])
    assert env == {"ZE_AFFINITY_MASK": "0.1"}


def test_an_integrated_gpu_has_memory_figures(xpu):
    xpu.module.mem_get_info = mock.Mock(side_effect=RuntimeError("no ext_intel_free_memory"))
    xpu.module.get_device_properties = lambda index: SimpleNamespace(total_memory=100)
    xpu.module.memory_reserved = lambda: 30
    assert (xpu.total_memory(), xpu.available_memory()) == (100, 70)


def probed(rank, count):
    started = []  # counting starts the runtime, in whichever process counts
    torch.version.xpu = "20260000"
    torch.xpu.device_count = lambda: started.append(True) or int(count)
    return _plugin._probe().state, started


@pytest.mark.parametrize(("count", "state"), [(2, "ready"), (0, "absent"), ("a fault", "broken")])
def test_the_probe_does_not_start_the_runtime(count, state):
    assert run_ranks(probed, 1, count, backend=None) == [(state, [])]


def build(rank, folder, content):
    def write(path):
        path.write_text(content)
        if content == "half":
            os.kill(os.getpid(), signal.SIGKILL)

    _toolchain.SOURCES, _toolchain.loaded_runtime = folder, lambda: folder / "libsycl.so.9"
    os.environ["XDG_CACHE_HOME"] = str(folder)
    return _toolchain.cached("shim", "", ".so", write).read_text()


def test_a_killed_build_leaves_no_lock_and_new_content_is_rebuilt(tmp_path):
    def built(content):
        return run_ranks(build, 1, tmp_path, content, backend=None, dying=[0], limit=30)[0]

    for name in ("shim.cpp", "libsycl.so.9"):
        (tmp_path / name).write_text("first")
    assert [built("half"), built("whole"), built("again")] == [None, "whole", "whole"]
    (tmp_path / "shim.cpp").write_text("other")
    assert built("again") == "again"
