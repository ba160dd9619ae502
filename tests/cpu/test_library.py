import ctypes
import platform
import sys

import pytest
import torch

import ds_accel
from ds_accel import ConfigurationError, DeviceError, ops
from ds_cpu import _library
from ds_cpu_plugin import VARIANTS
from support.processes import ROOT, require_programs, run, run_python


@pytest.mark.parametrize("variant", _library.runnable_variants())
def test_the_environment_forces_a_variant(site, monkeypatch, variant):
    monkeypatch.setenv("DS_CPU_ISA", variant)
    assert ops.selected_kernel("adam", "cpu", torch.float32) == f"cpu-{variant}"


@pytest.mark.skipif("avx2" not in _library.runnable_variants(), reason="needs AVX2")
def test_forcing_avx2_leaves_out_its_dot_products(site, monkeypatch):
    monkeypatch.setenv("DS_CPU_ISA", "avx2")
    assert ops.selected_kernel("linear[int4]", "cpu", torch.float32) == "cpu-avx2"


@pytest.mark.parametrize("variant", ["neon" if platform.machine() == "x86_64" else "avx2", "fast"])
def test_forcing_one_that_the_processor_lacks_raises(site, monkeypatch, variant):
    monkeypatch.setenv("DS_CPU_ISA", variant)
    with pytest.raises(ConfigurationError, match="runs only baseline"):
        ops.selected_kernel("adam", "cpu", torch.float32)
    with pytest.raises(DeviceError, match=f"DS_CPU_ISA={variant}"):
        ds_accel.get_accelerator("cpu")


@pytest.mark.parametrize(("name", "value"), [("ABI", -1), ("PATH", "/missing/libds_cpu.so")])
def test_a_bad_library_makes_the_device_broken(site, monkeypatch, name, value):
    monkeypatch.setattr(_library, name, value)
    monkeypatch.setattr(_library, "library", _library.library.__wrapped__)
    with pytest.raises(DeviceError, match="reinstall ds-accel-cpu"):
        ds_accel.get_accelerator("cpu")


def test_the_library_links_neither_torch_nor_python_nor_openmp():
    needed = run(["ldd", _library.PATH]).stdout
    assert "libc" in needed
    assert not any(name in needed for name in ("torch", "python", "omp", "stdc++"))


def test_the_step_runs_on_torchs_own_threads():
    done = run_python("""
        import os, torch
        from ds_accel import ops
        torch.set_num_threads(1)
        tensors = ops.AdamTensors(*([torch.ones(2**20)] for _ in range(4)), [torch.zeros(())])
        counts = [len(os.listdir("/proc/self/task"))]
        torch.set_num_threads(4)
        for work in (lambda: ops.adam(tensors, ops.AdamConfig()), tensors.params[0].sin):
            work()
            counts.append(len(os.listdir("/proc/self/task")))
        print(counts[1] - counts[0], counts[2] - counts[1])
    """)
    assert done.stdout == "3 0\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="caps an x86 instruction set")
def test_usable_and_native_dtypes_are_different_answers():
    source = """
        import torch, ds_accel
        cpu = ds_accel.get_accelerator("cpu")
        print(torch.bfloat16 in cpu.supported_dtypes(), torch.bfloat16 in cpu.native_dtypes())
    """
    assert run_python(source, ONEDNN_MAX_CPU_ISA="AVX2").stdout == "True False\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 asks the compiler's runtime")
def test_a_library_that_zig_builds_finds_the_same_variants(tmp_path):
    source, library = ROOT / "plugins/ds_cpu/csrc/dispatch.c", tmp_path / "zig.so"
    run([sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", "-fPIC", source, "-o", library])
    can_run = ctypes.CDLL(str(library)).ds_can_run
    assert [name for name in VARIANTS if can_run(name.encode())] == _library.runnable_variants()


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_clang_build_conforms(tmp_path):
    require_programs("clang")
    run([sys.executable, ROOT / "plugins/ds_cpu/hatch_build.py", tmp_path / "clang.so"], CC="clang")
    source = f"""
        from ds_accel import conformance
        from ds_cpu import _library
        _library.PATH = {str(tmp_path / "clang.so")!r}
        print(conformance.check("cpu").problems(), _library.library()._name)
    """
    assert run_python(source).stdout == f"[] {tmp_path / 'clang.so'}\n"
