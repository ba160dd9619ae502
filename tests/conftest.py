import gc
import os
from unittest import mock

import pytest
import torch
from hypothesis import settings

from ds_accel import ops
from ds_cpu import _allocator, _overrides
from ds_cpu._library import runnable_variants
from support.plugins import Site, forget_plugins

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith(("DS_ACCEL_", "DS_CPU_"))]:
    if variable != "DS_CPU_BUILD_CACHE":
        del os.environ[variable]

NATIVE_KERNELS = [f"cpu-{variant}" for variant in runnable_variants()]


def pytest_collection_finish():
    gc.freeze()  # what the tests import lives on, and takes half a second to scan each time


@pytest.fixture(autouse=True)
def _same_start():
    """Seeds each test, and undoes what prepare() and `ds-accel train` set for the process."""
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", DS_ACCEL_DEVICE="cpu"):
        yield
    for wrappers in list(_overrides._active):
        _overrides.switch(wrappers, False)
    _allocator.switch(False)


@pytest.fixture(params=[*NATIVE_KERNELS, "reference"])
def adam_kernel(request):
    with ops.pin("adam", request.param):
        yield request.param


@pytest.fixture(params=NATIVE_KERNELS)
def native_kernel(request):
    with ops.pin("adam", request.param):
        yield request.param


@pytest.fixture
def site(tmp_path, monkeypatch, _same_start):
    """A folder on sys.path into which a test installs plugins."""
    monkeypatch.delenv("DS_ACCEL_DEVICE")
    site = Site(tmp_path / "site")
    monkeypatch.syspath_prepend(site.path)
    forget_plugins()
    yield site
    site.unload()
    forget_plugins()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def unpackaged(monkeypatch):
    """Leaves out the conformance checks that start a new process."""
    monkeypatch.setattr("ds_accel.conformance._packaging._run", lambda *arguments: None)


def pytest_collection_modifyitems(items):
    """The SYCL kernels take minutes to compile. Last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.name != "test_sycl_kernels.py")
