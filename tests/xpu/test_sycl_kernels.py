"""The real SYCL kernels, executed on Intel's OpenCL CPU device."""

import os
import shutil

import pytest
import torch

from ds_accel import PluginWarning, Request, conformance, ops
from ds_xpu import _plugin, _toolchain
from support import fake_xpu
from support.adam import DTYPES, Twins, check_huge_step, make_params
from support.processes import missing, require_programs
from support.ranks import run_ranks


@pytest.fixture(scope="module")
def on_opencl(tmp_path_factory):
    if not (fake_xpu.LIBRARIES / "libintelocl.so").exists():
        missing("intel-sycl-rt and intel-opencl-rt")
    require_programs("g++")
    folder = tmp_path_factory.mktemp("sycl")
    queue = fake_xpu.build_queue_library(folder)

    def run(check, processes=1):
        options = {"backend": None, "XDG_CACHE_HOME": str(folder)}
        return run_ranks(in_a_process, processes, queue, check.__name__, **options)

    return run


def in_a_process(rank, queue, name):
    fake_xpu.install(queue)
    return globals()[name]()


def first_use():
    with ops.pin("packbits", "xpu-sycl", simulate=True):
        assert ops.packbits(torch.tensor([1.0, -1.0, -0.0])).tolist() == [0b10100000]
    built = _toolchain._cache_path("shim.cpp", ".so").parent.iterdir()
    return {path.suffix: path.stat().st_mtime_ns for path in built if path.suffix != ".lock"}


def later_use():
    os.environ["PATH"] = ""
    assert not shutil.which("g++")
    return first_use()


def test_racing_processes_build_once_and_later_ones_need_no_compiler(on_opencl):
    first, second = on_opencl(first_use, 2)
    assert first.keys() == {".so", ".spv"}
    assert [first, first] == [second, *on_opencl(later_use)]


def conform():
    results = conformance.check("xpu", simulate=True).results
    return [result for result in results if " xpu-" in result.subject]


def test_every_kernel_conforms(on_opencl):
    (results,) = on_opencl(conform)
    assert [result for result in results if result.status != "passed"] == []
    assert len({result.subject for result in results}) == 12


def agree():
    with ops.pin("adam", "xpu-sycl", simulate=True):
        for dtype in DTYPES:
            Twins(make_params(dtype=dtype), lr=0.1, amsgrad=True, clip=1.0).run()
        Twins(make_params(), lr=0.1).run(scale=1e-7)
        Twins(make_params(), clip=1.0).run(scale=1e25)
    return "agreed"


def test_tight_agreement_with_float64(on_opencl):
    assert on_opencl(agree) == ["agreed"]


def huge():
    with ops.pin("adam", "xpu-sycl", simulate=True):
        check_huge_step()
    return "agreed"


@pytest.mark.soak
def test_counts_beyond_two_to_the_31(on_opencl):
    assert on_opencl(huge) == ["agreed"]


def on_an_older_runtime():
    key = _toolchain._cache_path("shim.cpp", ".so")
    torch.version.xpu = "20250302"
    assert _toolchain._cache_path("shim.cpp", ".so") != key
    with pytest.warns(PluginWarning, match="oneAPI 20250302; Adam uses torch's fused"):
        return ops.selected_kernel("adam", "xpu", torch.float32)


def test_a_runtime_that_we_cannot_serve_is_named_and_torchs_kernel_used(on_opencl):
    assert on_opencl(on_an_older_runtime) == ["xpu-torch-fused"]


def test_host_tensors_are_refused():
    assert "not cpu" in _plugin._accepts(Request(torch.device("cpu"), (torch.float32,)))
