"""The real Triton kernels, interpreted and compiled; and the plugin over a fake driver."""

import json
import os
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import ds_accel
from ds_accel import DeviceError, Request
from ds_cuda import _plugin
from support.processes import ROOT, missing, run, run_python


@pytest.fixture
def triton():
    if not find_spec("triton"):
        missing("triton")


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.soak) for d in ("float32", "float16"))],
)
def test_the_kernels_conform_in_the_interpreter(triton, dtype):
    source = f"""
        from ds_accel._cli import main
        from support.plugins import built_in_ops
        for op in built_in_ops().values():
            op.checked = [each for each in op.checked if str(each) == "torch.{dtype}"]
        assert main(["check", "--plugin", "cuda", "--simulate", "--json"]) == 0
    """
    paths = ":".join(sys.path)
    done = run_python(source, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=paths)
    kernels = [r for r in json.loads(done.stdout)["results"] if "cuda-triton" in r["subject"]]
    # A subject for each op. LeanAdamW takes no fp16 parameters.
    subjects = len(_plugin.ds_ops()) - (dtype == "float16")
    assert len({result["subject"] for result in kernels}) == subjects
    assert {(result["status"], result["where"]) for result in kernels} == {("passed", "simulated")}


def test_tight_agreement_with_float64_in_the_interpreter(triton):
    source = """
        import torch
        from ds_accel import ops
        from support.adam import DTYPES, Twins, make_params
        torch.manual_seed(0)
        with ops.pin("adam", "cuda-triton", simulate=True):
            for dtype in DTYPES:
                Twins(make_params(dtype=dtype), lr=0.1, amsgrad=True, clip=1.0).run(2)
            Twins(make_params(), lr=0.1).run(2, scale=1e-7)
            Twins(make_params(), clip=1.0).run(1, scale=1e25)
        print("agreed")
    """
    done = run_python(source, TRITON_INTERPRET="1", PYTHONPATH=":".join(sys.path))
    assert done.stdout == "agreed\n"


def test_models_on_the_interpreted_kernels_and_in_a_captured_graph(triton):
    source = """
        import contextlib, copy, pytest, torch, ds_accel, ds_infer
        from ds_accel import ops
        from support import fake_graphs
        from support.language_models import DECODER_OPS, bloom, check_stepwise, decoder, words
        from support.quantized import pinned, with_weights_of
        graphs = fake_graphs.install(ds_accel.get_accelerator())
        ids = words(1, 2)
        def tokens(model):
            return model.generate(ids, max_new_tokens=6).tolist()
        with contextlib.ExitStack() as pins:
            for op in DECODER_OPS:
                kernel = "reference" if op == "linear" else "cuda-triton"
                pins.enter_context(ops.pin(op, kernel, simulate=True))
            for plain in (bloom(heads=3, layers=1), decoder("gemma3_text")):
                check_stepwise(ds_infer.accelerate(copy.deepcopy(plain)), plain)
            ours = ds_infer.accelerate(decoder("qwen3_moe"), capture_graph=True)
            assert tokens(ours) == tokens(decoder("qwen3_moe"))
            assert [graph.replays for graph in graphs] == [3]
            engine = ds_infer.Engine(decoder("olmo3"), capture_graph=True, cache_tokens=64)
            found = engine.generate([ids[0], ids[0, :1]], max_new_tokens=6)[0].tokens
            assert [ids[0].tolist() + found] == tokens(decoder("olmo3"))
            assert [graph.replays for graph in graphs] == [3, 3, 3]
            hybrid = decoder("qwen3_5_text", linear_num_value_heads=2)
            engine = ds_infer.Engine(copy.deepcopy(hybrid), capture_graph=True, cache_tokens=64)
            found = engine.generate(ids, max_new_tokens=6)[0].tokens
            assert [ids[0].tolist() + found] == tokens(hybrid)
            small = ds_infer.accelerate(decoder("qwen3_moe"), capture_graph=True, quantize="int4")
            with pinned("cuda-triton", simulate=True):
                assert tokens(small) == tokens(with_weights_of(small, decoder("qwen3_moe")))
        with ops.pin("paged_attention", "reference"), pytest.raises(ValueError, match="a kernel"):
            tokens(ours)
        print("agreed")
    """
    done = run_python(source, TRITON_INTERPRET="1", PYTHONPATH=":".join(sys.path))
    assert done.stdout == "agreed\n"


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_whole_jobs_in_the_interpreter(triton):
    source = """
        from ds_accel import _dispatch
        from ds_accel.conformance import _full, _jobs
        used = set()
        def note(op, name, kernel):
            used.update([op.name] * (name == "cuda-triton"))
            return kernel
        for command in ("finetune", "serve"):
            with _full._simulating("cuda"), _jobs.samples(command, tiny=True) as jobs:
                for job in jobs:
                    with _dispatch.wrapping(note):
                        _jobs.verify(job, job.run())
        assert {"varlen_attention_backward", "paged_attention", "linear_backward"} <= used
    """
    run_python(source, timeout=850, TRITON_INTERPRET="1", PYTHONPATH=":".join(sys.path))


@pytest.mark.parametrize(
    "target",
    ["sm_90", *(pytest.param(t, marks=pytest.mark.soak) for t in ("sm_75", "sm_80", "gfx942"))],
)
def test_the_kernels_compile_with_no_spills_and_wide_loads(triton, target, tmp_path):
    script = ROOT / "tests/fixtures/compile_kernels.py"
    done = run([sys.executable, script, target], TRITON_CACHE_DIR=str(tmp_path))
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    # A chunk of the delta rule has more matrices in use at once than the registers hold.
    assert [k for k in kernels if k["spilled"] and "delta_rule" not in k["kernel"]] == []
    # GPUs from 8.6 to 8.9 have 99 KiB of shared memory, which is less than 8.0 and 9.0 have.
    shared = 64 * 1024 if target in ("sm_75", "gfx942") else 99 * 1024
    assert [kernel for kernel in kernels if kernel["shared"] > shared] == []
    # Enough for every element that a thread reads. AMD has twice the threads in a block.
    needed = {"update": 4, "sum_squares": 2} if "gfx" in target else {"update": 8, "sum_squares": 4}
    needed |= {"layer_norm": 1, "bare_adam": 0 if "gfx" in target else 4}
    needed |= {"attend_tiles": 2, "multiply_vectors": 4, "multiply_tiles": 2, "add_rms_norm": 2}
    needed |= {"multiply_panels": 1, "lean_update": 0 if "gfx" in target else 2}
    needed |= {"rms_norm_backward": 1 if "gfx" in target else 2}
    needed |= {"gated_backward": 0 if "gfx" in target else 3}
    assert needed.keys() <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["wide"] >= needed.get(kernel["kernel"], 0), kernel


@pytest.fixture
def driver(site, monkeypatch):
    """Two GPUs, and an error from anything that would spoil a later fork."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    monkeypatch.setattr(torch.version, "cuda", None)  # so that no driver's version is asked for
    for name in ("is_available", "init", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock(side_effect=AssertionError(name)))
    return monkeypatch


def test_selection_makes_no_context(driver):
    cuda = ds_accel.get_accelerator()
    assert (cuda.name, cuda.communication_backend_name()) == ("cuda", "nccl")
    assert not (cuda.is_synchronized_device() or cuda.use_host_timers())
    assert not (cuda.resolves_data_dependency() or cuda.handles_memory_backpressure())
    env = {"CUDA_VISIBLE_DEVICES": "GPU-aa,MIG-bb"}
    cuda.set_visible_devices_envs(env, [1])
    assert env == {"CUDA_VISIBLE_DEVICES": "MIG-bb"}


def test_on_rocm_the_variable_that_wins_is_narrowed(driver):
    driver.setattr(torch.version, "hip", "7.0")
    for env in ({"HIP_VISIBLE_DEVICES": "4,5"}, {"CUDA_VISIBLE_DEVICES": "4,5"}):
        ds_accel.get_accelerator().set_visible_devices_envs(env, [1])
        with mock.patch.dict(os.environ, env):
            assert torch.cuda._parse_visible_devices() == [5]


@pytest.mark.parametrize(("version", "state"), [(12080, "broken"), (13000, "ready")])
def test_a_driver_that_is_too_old_for_torch_is_broken(driver, tmp_path, version, state):
    (tmp_path / "cuda.c").write_text(f"int cuDriverGetVersion(int *v) {{ *v = {version}; }}")
    run(["cc", "-shared", "-fPIC", tmp_path / "cuda.c", "-o", tmp_path / "libcuda.so.1"])
    driver.setattr(_plugin, "_DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    driver.setattr(torch.version, "cuda", "13.1")
    probe = _plugin._probe()
    assert probe.state == state and ("supports CUDA 12.8" in probe.reason) == (state == "broken")


@pytest.mark.parametrize(
    ("rank", "current", "chosen"), [("1", 0, [1]), ("1", 3, []), ("4", 0, []), ("-1", 0, [])]
)
def test_under_torchrun_a_rank_starts_on_its_own_gpu_unless_it_chose(driver, rank, current, chosen):
    calls = []
    fakes = {"device_count": lambda: 4, "is_initialized": lambda: True, "set_device": calls.append}
    fakes |= {"current_device": lambda: current, "_lazy_call": lambda call: call()}
    for name, fake in fakes.items():
        driver.setattr(torch.cuda, name, fake)
    driver.setenv("LOCAL_RANK", rank)
    ds_accel.get_accelerator()
    assert calls == chosen


def test_bf16_is_declined_below_capability_8(triton, driver):
    device = torch.device("cuda", 0)
    assert "has 7.5" in _plugin._accepts(Request(device, (torch.bfloat16,)))
    assert _plugin._accepts(Request(device, (torch.float16,))) is None
    assert torch.bfloat16 not in ds_accel.get_accelerator("cuda").native_dtypes()
    assert "TRITON_INTERPRET" in _plugin._accepts(Request(torch.device("cpu"), (torch.float32,)))


def test_a_gpu_that_torch_cannot_use_is_broken_not_absent(driver, tmp_path):
    driver.setattr(torch.cuda, "device_count", lambda: 0)
    driver.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver.setattr(_plugin, "_DRIVER_FILE", tmp_path / "none")
    assert _plugin._probe().state == "absent"
    driver.setattr(_plugin, "_DRIVER_FILE", tmp_path)
    with pytest.raises(DeviceError, match="an NVIDIA driver is loaded"):
        ds_accel.get_accelerator()
    driver.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ds_accel.get_accelerator().name == "cpu"
