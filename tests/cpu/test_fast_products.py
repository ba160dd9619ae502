"""The capabilities that replace torch's matrix products."""

import itertools
import platform
import threading

import pytest
import torch
from torch.nn import functional as F

import ds_accel
from ds_cpu import _fast_bf16, _fast_fp32, _library, _native
from support.adam import assert_identical
from support.processes import run_python

SDPA = F.scaled_dot_product_attention
CASES = {
    "linear": (F.linear, [(3, 9, 40), (24, 40), (24,)]),
    "matmul": (torch.matmul, [(9, 40), (40, 7)]),
    "batched": (torch.matmul, [(2, 3, 9, 40), (3, 40, 7)]),
    "baddbmm": (lambda *a: torch.baddbmm(*a, beta=0.5, alpha=2), [(9, 7), (2, 9, 40), (2, 40, 7)]),
    "causal": (lambda *a: SDPA(*a, is_causal=True), [(2, 3, 20, 8)] * 3),
    "masked": (lambda *a: SDPA(*a, torch.arange(20).expand(20, 20) < 15), [(2, 3, 20, 8)] * 3),
    "conv1d": (F.conv1d, [(2, 4, 20), (6, 4, 3)]),
    "conv2d": (lambda *a: F.conv2d(*a, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3), (6,)]),
    "transposed": (F.conv_transpose2d, [(2, 4, 5, 5), (4, 3, 3, 3)]),
}


@pytest.fixture
def cpu(monkeypatch):
    monkeypatch.setenv("DS_CPU_FAST_BF16", "1")
    monkeypatch.setenv("DS_CPU_FAST_FP32", "1")
    accelerator = ds_accel.get_accelerator("cpu")
    accelerator.fast_fp32(False)
    yield accelerator
    accelerator.fast_bf16(False)
    accelerator.fast_fp32(False)


def forward_and_backward(function, shapes, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16().to(dtype).requires_grad_() for shape in shapes]
    output = function(*inputs)
    slope = torch.randn(output.shape).bfloat16().to(dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, slope)]


def operators(work):
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("case", CASES)
def test_bf16_is_widened_forward_and_backward_and_fp32_is_untouched(cpu, case, monkeypatch):
    def run(dtype=torch.bfloat16):
        return forward_and_backward(*CASES[case], dtype)

    def casts():
        return operators(run).count("aten::_to_copy")

    monkeypatch.setattr(_fast_bf16, "_native_products", lambda: None)
    stock, stock_fp32, stock_casts = run(), run(torch.float32), casts()
    assert cpu.fast_bf16()
    for actual, exact in zip(run(), run(torch.float64), strict=True):
        assert actual.dtype == torch.bfloat16
        assert (actual - exact).norm() < 0.005 * exact.norm()
    assert casts() >= stock_casts + 5  # two operands going forward, three or more coming back
    assert_identical(run(torch.float32), stock_fp32)
    assert not cpu.fast_bf16(False)
    assert_identical(run(), stock)
    assert casts() == stock_casts


@pytest.fixture(params=_library.runnable_variants())
def native(cpu, monkeypatch, request):
    """Pins the native product: nothing else may multiply bf16 matrices."""
    monkeypatch.setattr(_fast_bf16, "_native_products", lambda: _native.threaded(request.param))
    monkeypatch.setattr(_fast_bf16, "_widen", None)
    cpu.fast_bf16()


def whole_numbers(rows, columns, is_transposed):
    """Their sums of products are exact in fp32. A NaN lies beyond each edge."""
    shape = (columns, rows) if is_transposed else (rows, columns)
    frame = torch.full([size + 2 for size in shape], torch.nan, dtype=torch.bfloat16)
    inside = frame[1:-1, 1:-1].copy_(torch.randint(-9, 9, shape))
    return inside.T if is_transposed else inside


@pytest.mark.parametrize(
    "sizes", [(2, 1, 1), (7, 33, 17), (13, 257, 200), (601, 515, 35), (25, 40, 1601)], ids=str
)
def test_the_native_product_rounds_once_in_every_layout(native, threads, sizes):
    rows, depth, columns = sizes
    for flips in itertools.product([False, True], repeat=2):
        left, right = whole_numbers(rows, depth, flips[0]), whole_numbers(depth, columns, flips[1])
        bias, exact = whole_numbers(1, columns, False)[0], left.double() @ right.double()
        for count in (1, 3):
            threads(count)
            assert_identical(left @ right, exact.bfloat16())
            assert_identical(torch.addmm(bias, left, right), (exact + bias).bfloat16())


def test_the_native_product_takes_expanded_operands_and_ignores_the_thread_count(native, threads):
    left, right = torch.randn(700).bfloat16().expand(99, 700), torch.randn(700, 300).bfloat16()
    products = [threads(count) or left @ right for count in (1, 2, 5)]
    assert_identical(products[1:], [products[0]] * 2)
    torch.testing.assert_close(products[0], (left.double() @ right.double()).bfloat16())


def test_products_that_the_native_kernel_cannot_take(cpu):
    cpu.fast_bf16()
    x = whole_numbers(6, 6, False)
    assert_identical(x[::2, ::2] @ x[:3], (x[::2, ::2].float() @ x[:3].float()).bfloat16())
    assert_identical(torch.addmm(x, x, x, beta=2), (2 * x + x.float() @ x.float()).bfloat16())
    assert_identical(x[:, :0] @ x[:0], torch.zeros_like(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x[:3]


def test_autograd_still_saves_bf16_and_mixed_dtypes_still_raise(cpu):
    cpu.fast_bf16()
    saved, x = [], torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.dtype) or t, lambda t: t
    ):
        x @ x
    assert saved == [torch.bfloat16] * 2
    with pytest.raises(RuntimeError, match="dtype"):
        x @ x.float()


def test_it_reaches_other_threads(cpu):
    cpu.fast_bf16()
    x, seen = torch.ones(2, 4, 4, dtype=torch.bfloat16), []
    thread = threading.Thread(target=lambda: seen.extend(operators(lambda: x @ x)))
    thread.start()
    thread.join()
    assert "aten::_to_copy" in seen


def test_it_follows_the_processor_unless_told_otherwise(cpu, monkeypatch):
    monkeypatch.setenv("DS_CPU_FAST_BF16", "0")
    assert not cpu.fast_bf16()
    monkeypatch.setenv("DS_CPU_FAST_BF16", "yes")
    with pytest.raises(ds_accel.ConfigurationError, match="auto, 0 or 1"):
        cpu.fast_bf16()
    monkeypatch.delenv("DS_CPU_FAST_BF16")
    assert cpu.fast_bf16() == (torch.bfloat16 not in cpu.native_dtypes())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="caps an x86 instruction set")
def test_prepare_switches_it_on_and_an_import_never_does():
    source = """
        import torch, ds_accel, ds_cpu, ds_train
        ds_accel.get_accelerator()
        for fast in (None, False, True):
            if fast is not None:
                ds_train.prepare(torch.nn.Linear(2, 2), dtype=torch.bfloat16, fast_bf16=fast)
            print("_overrides.py" in torch._C._dispatch_dump("aten::mm"))
    """
    done = run_python(
        source, ONEDNN_MAX_CPU_ISA="AVX2", DS_ACCEL_DEVICE="cpu", GLOO_SOCKET_IFNAME="lo"
    )
    assert done.stdout.split() == ["False", "False", "True"]


@pytest.mark.parametrize(
    ("function", "shapes", "served"),
    [
        (F.linear, [(3, 50, 200), (170, 200), (170,)], 3),
        (lambda a, b: a[:, ::2] @ b, [(150, 400), (200, 170)], 3),
        (lambda *a: torch.addmm(*a, beta=2), [(170,), (150, 200), (200, 170)], 2),
        (torch.addmm, [(150, 170), (150, 200), (200, 170)], 2),
        (torch.matmul, [(9, 40), (40, 7)], 0),
    ],
)
def test_fp32_products_through_onednn_keep_full_precision(cpu, function, shapes, served):
    assert cpu.fast_fp32() and cpu.fast_bf16()
    results = []
    seen = operators(lambda: results.extend(forward_and_backward(function, shapes, torch.float32)))
    assert seen.count("mkldnn::_linear_pointwise") == served
    exact = forward_and_backward(function, shapes, torch.float64)
    for actual, expected in zip(results, exact, strict=True):
        assert (actual - expected).norm() < 1e-6 * expected.norm()
    a, b = torch.randn(2, 200, 200)
    assert (a @ b - a.double() @ b.double()).abs().max() < 1e-3  # tf32 or bf16 would miss this


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="replaces MKL")
@pytest.mark.parametrize(
    ("maker", "family", "isa", "on"),
    [
        ("AuthenticAMD", 26, "AVX512", True),
        ("AuthenticAMD", 26, "AVX2", False),
        ("AuthenticAMD", 25, "AVX512", False),
        ("GenuineIntel", 26, "AVX512", False),
        (None, 26, "AVX512", False),
    ],
)
def test_fp32_is_switched_only_from_zen_5_on(cpu, monkeypatch, tmp_path, maker, family, isa, on):
    if maker:
        text = f"processor\t: 0\nvendor_id\t: {maker}\ncpu family\t: {family}\nmodel\t\t: 2\n"
        (tmp_path / "cpuinfo").write_text(text)
    monkeypatch.setattr(_fast_fp32, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: isa)
    monkeypatch.delenv("DS_CPU_FAST_FP32")
    assert cpu.fast_fp32() == on


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 oneDNN's log")
def test_old_shapes_are_forgotten_and_give_the_same_bits_again():
    source = """
        import os, torch, ds_accel
        ds_accel.get_accelerator("cpu").fast_fp32()
        assert not [name for name in os.environ if name.endswith("CACHE_CAPACITY")]
        left, right = torch.randn(800, 128), torch.randn(128, 128)
        first = left[:300] @ right
        for rows in [300, *range(301, 701)]:
            left[:rows] @ right
        assert torch.equal(left[:300] @ right, first)
    """
    done = run_python(source, DS_CPU_FAST_FP32="1", ONEDNN_VERBOSE="profile_create")
    compiled = [line for line in done.stdout.splitlines() if "create:cache_miss" in line]
    assert sum("mb300ic128oc128" in line for line in compiled) == 2
