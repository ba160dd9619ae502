"""The real SYCL kernels, executed on Intel's OpenCL CPU device."""

import contextlib
import copy
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch

import ds_infer
from ds_accel import PluginWarning, Request, _dispatch, conformance, ops
from ds_accel._discovery import label
from ds_accel.conformance import _jobs
from ds_accel.contracts import op_named
from ds_cuda import _plugin as cuda_plugin
from ds_xpu import _launcher, _plugin, _products, _toolchain
from support import fake_xpu
from support.adam import DTYPES, Twins, check_huge_step, make_params
from support.language_models import decoder, gpt2, words
from support.plugins import built_in_ops
from support.processes import missing, require_programs
from support.ranks import run_ranks

OPS = {label(offer.op, offer.format) for offer in _plugin.ds_ops()}


@pytest.fixture(scope="module")
def on_opencl(tmp_path_factory):
    if not (fake_xpu.LIBRARIES / "libintelocl.so").exists():
        missing("intel-sycl-rt and intel-opencl-rt")
    require_programs("g++")
    folder = tmp_path_factory.mktemp("sycl")
    queue = fake_xpu.build_queue_library(folder)

    def run(check, *arguments, processes=1):
        options = {"backend": None, "XDG_CACHE_HOME": str(folder), "limit": 400}
        return run_ranks(in_a_process, processes, queue, check.__name__, arguments, **options)

    return run


def in_a_process(rank, queue, name, arguments):
    fake_xpu.install(queue)
    return globals()[name](*arguments)


@contextlib.contextmanager
def pinned(names=OPS):
    with contextlib.ExitStack() as pins:
        for name in names:
            pins.enter_context(ops.pin(name, "xpu-sycl", simulate=True))
        yield


def built():
    return sorted(Path(os.environ["XDG_CACHE_HOME"], "ds-accel").glob("*.s[op]*"))


def test_it_has_a_kernel_for_every_op_that_cuda_has():
    assert {label(offer.op, offer.format) for offer in cuda_plugin.ds_ops()} == OPS


def first_use():
    with ops.pin("packbits", "xpu-sycl", simulate=True):
        assert ops.packbits(torch.tensor([1.0, -1.0, -0.0])).tolist() == [0b10100000]
    return {path.name: path.stat().st_mtime_ns for path in built()}


def later_use():
    os.environ["PATH"] = ""
    assert not shutil.which("g++")
    return first_use()


def test_racing_processes_build_only_what_they_need_once_and_later_ones_need_no_compiler(on_opencl):
    first, second = on_opencl(first_use, processes=2)
    # `unpackbits` is what tries the toolchain.
    assert [name.split("-")[0] for name in first] == ["packbits", "shim", "unpackbits"]
    assert [first, first] == [second, *on_opencl(later_use)]


def capabilities(spirv):
    """They are a module's first instructions, of two words each, after five of header."""
    pairs = struct.iter_unpack("2I", spirv[20 : 20 + 8 * 40])
    return {capability for instruction, capability in pairs if instruction == 2 << 16 | 17}


def conform(dtype):
    for op in built_in_ops().values():
        op.checked = [each for each in op.checked if each == dtype]
    results = conformance.check("xpu", simulate=True).results
    modules = {
        path.name: capabilities(path.read_bytes()) for path in built() if ".spv" in path.name
    }
    return [result for result in results if " xpu-" in result.subject], modules


@pytest.mark.timeout(450)
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(d, marks=pytest.mark.soak) for d in (torch.float, torch.half))],
)
def test_every_kernel_conforms_and_needs_no_float64(on_opencl, dtype):
    ((results, modules),) = on_opencl(conform, dtype)
    assert [result for result in results if result.status != "passed"] == []
    # A subject for each offer. LeanAdamW takes no fp16 parameters.
    subjects = len(_plugin.ds_ops()) - (dtype == torch.float16)
    assert len({result.subject for result in results}) == subjects
    assert {name.split("-")[0] for name in modules} == _launcher._sources().keys()
    kernel, float64 = 6, 10
    assert all(kernel in needed and float64 not in needed for needed in modules.values())


def by_other_routes():
    """The cases are too small for several tiles, and no graph is captured in them."""
    products = [name for name in OPS if "linear" in name or "experts" in name]
    _products.TILE, torch.xpu.is_current_stream_capturing = 1, lambda: True
    with pinned(products):
        for name in products:
            for case in conformance.cases_of(op_named(name)).values():
                torch.manual_seed(0)
                case(torch.device("cpu"), torch.bfloat16)
    return len(products)


def test_weights_of_several_tiles_and_experts_under_capture(on_opencl):
    assert on_opencl(by_other_routes) == [9]


def serve_like_the_cpu(model, quantize):
    """Only the first token, since a near tie may part the two after it."""

    def logprobs():
        engine = ds_infer.Engine(copy.deepcopy(model).bfloat16(), quantize, cache_tokens=64)
        prompts = [row.tolist() for row in words(2, 5)]
        results = engine.generate(prompts, max_new_tokens=1, temperature=0, logprobs=0)
        return [result.logprobs[0].logprob for result in results]

    torch.manual_seed(0)
    with pinned():
        ours = logprobs()
    torch.manual_seed(0)
    assert ours == pytest.approx(logprobs(), abs=0.1)


def whole_jobs():
    def run():
        for command in ("finetune", "serve"):
            with _jobs.samples(command, tiny=True) as jobs:
                for job in jobs:
                    with pinned():
                        result = job.run()
                    _jobs.verify(job, result)
        with _jobs.samples("finetune", tiny=True) as jobs, pinned():
            adapted = next(iter(jobs)).run("--quantize", "int8", "--lora", "8").report
        assert adapted["held_out_loss"]["2"] < adapted["held_out_loss"]["0"]
        serve_like_the_cpu(gpt2(), None)
        for quantize in ("int8", "int4"):
            serve_like_the_cpu(decoder("mixtral", num_experts_per_tok=5), quantize)

    used = set()
    with _dispatch.wrapping(lambda op, name, k: used.add((op.selector.label, name)) or k):
        run()
    return {op for op, kernel in used if kernel == "xpu-sycl"}


@pytest.mark.timeout(450)
def test_finetune_and_the_engine_on_all_the_kernels(on_opencl):
    (used,) = on_opencl(whole_jobs)
    assert OPS - used == {"bare_adam", "packbits", "unpackbits"}  # for DeepSpeed and 1-bit Adam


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
    key = _toolchain._cache_path("shim", "", ".so")
    torch.version.xpu = "20250302"
    assert _toolchain._cache_path("shim", "", ".so") != key
    assert not op_named("add_rms_norm").has_kernel(torch.device("xpu"), torch.float32)
    with pytest.warns(PluginWarning, match="oneAPI 20250302; Adam uses torch's fused"):
        return ops.selected_kernel("adam", "xpu", torch.float32)


def test_a_runtime_that_we_cannot_serve_is_named_and_torchs_kernel_used(on_opencl):
    assert on_opencl(on_an_older_runtime) == ["xpu-torch-fused"]


def test_host_tensors_are_refused():
    assert "not cpu" in _plugin._accepts(Request(torch.device("cpu"), (torch.float32,)))
