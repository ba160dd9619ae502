"""LeanAdamW in one process: its size, its kernels, and its state dicts."""

import copy
import pickle

import pytest
import torch
from torch.profiler import profile

from conftest import NATIVE_KERNELS
from ds_accel import DsAccelError, ops
from ds_accel.optim import FusedAdamW, decode_lean_state
from ds_train import CPULeanAdamW, LeanAdamW
from support.adam import assert_identical, make_params, set_grads, snapshot
from support.simulated import simulated_accelerator

SHAPES = [(4097,), (70, 99), (5,), (0,), (40_003,)]
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _pinned():
    with ops.pin("lean_adamw", NATIVE_KERNELS[-1]):
        yield


def stepped(kind=LeanAdamW, dtype=torch.bfloat16, steps=3, **settings):
    torch.manual_seed(0)
    return advance(kind(make_params(SHAPES, dtype), lr=0.01, **settings), steps)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def advance(optimizer, steps=2):
    torch.manual_seed(1)
    for _ in range(steps):
        for param in params_of(optimizer):
            decades = torch.randint(-9, 2, param.shape) * (torch.arange(param.shape[-1]) > 500)
            used = torch.arange(param.shape[-1]) % 1000 < 900
            param.grad = (torch.randn(param.shape) * 10.0**decades * used).to(param.dtype)
        optimizer.step()
    return optimizer


def copies(optimizer):
    return [param.detach().clone().requires_grad_() for param in params_of(optimizer)]


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 7.125), (torch.float32, 10.125)])
def test_bytes_for_each_element(dtype, size):
    (param,) = make_params([(256, 256)], dtype)
    optimizer = advance(LeanAdamW([param]))
    held = [param, param.grad, *optimizer.state[param].values()]
    assert sum(t.untyped_storage().nbytes() for t in held) == size * param.numel() + 4


def test_small_tensors_and_groups_that_ask_are_stepped_as_adamw_steps_them():
    def run(kind):
        torch.manual_seed(0)
        small, asks, lean = make_params([(4095,), (5000,), (5000,)], torch.bfloat16)
        groups = [{"params": [small, lean]}, {"params": [asks], "fp32_state": True}]
        optimizer = advance(kind(groups, max_grad_norm=1.0))
        return [(p, optimizer.state[p]) for p in (small, asks)], optimizer.state[lean]

    (ours, state), (plain, _) = run(LeanAdamW), run(FusedAdamW)
    assert_identical(ours, plain)
    assert state.keys() == {"step", "exp_avg_code", "exp_avg_sq_code", "scale", "remainder"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_variant_and_thread_count_gives_the_same_bits(dtype, threads):
    results = []
    for kernel in NATIVE_KERNELS:
        for count in (1, 2, 5):
            threads(count)
            with ops.pin("lean_adamw", kernel):
                results.append(snapshot(stepped(dtype=dtype, max_grad_norm=1.0)))
    for result in results[1:]:
        assert_identical(result, results[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reference_writes_the_same_moments_as_the_native_kernel(dtype):
    native = snapshot(stepped(dtype=dtype))[1]
    with ops.pin("lean_adamw", "reference"):
        reference = snapshot(stepped(dtype=dtype))[1]
    for key in ("exp_avg_code", "exp_avg_sq_code", "scale"):
        assert_identical(native[4][key], reference[4][key])


def test_the_reference_uses_no_float64():
    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    params = make_params([(5000,)], torch.bfloat16)
    set_grads(params)
    with ops.pin("lean_adamw", "reference"), NoFloat64():
        optimizer = LeanAdamW(params, max_grad_norm=1.0)
        optimizer.step()
    assert float(optimizer.grad_norm) == pytest.approx(float(params[0].grad.float().norm()))


def test_a_step_allocates_nothing_in_proportion_to_the_model():
    optimizer = stepped(max_grad_norm=1.0)
    with profile(profile_memory=True) as trace:
        optimizer.step()
    assert sum(max(0, event.self_cpu_memory_usage) for event in trace.events()) < 1000


def test_a_transposed_parameter_is_stepped_as_a_contiguous_one():
    plain = torch.randn(99, 70).bfloat16()
    pair = [plain, plain.T.contiguous().T]
    assert_identical(*(snapshot(advance(LeanAdamW([param]))) for param in pair))


@pytest.mark.parametrize("dtype", DTYPES)
def test_offloading_in_buckets_changes_no_bit(dtype):
    with simulated_accelerator() as device:
        offloaded = stepped(CPULeanAdamW, dtype, bucket_size=3001, accelerator=device)
        device.synchronize()
    assert_identical(snapshot(offloaded), snapshot(stepped(dtype=dtype)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_state_dicts_and_pickles_resume_bit_exactly(dtype):
    first = stepped(dtype=dtype)
    second, third = LeanAdamW(copies(first)), pickle.loads(pickle.dumps(first))
    second.load_state_dict(first.state_dict())
    expected = snapshot(advance(first))
    assert_identical(snapshot(advance(second)), expected)
    assert_identical(snapshot(advance(third)), expected)


def assert_moves_alike(first, second, tolerance):
    starts = copies(first)
    torch.manual_seed(2)
    for ours, theirs in zip(params_of(first), params_of(second), strict=True):
        ours.grad = theirs.grad = torch.randn_like(ours)
    first.step()
    second.step()
    for start, *params in zip(starts, params_of(first), params_of(second), strict=True):
        ours, theirs = (
            decode_lean_state(p, o.state[p]).get("master", p).detach() - start.detach()
            for p, o in zip(params, (first, second), strict=True)
        )
        assert (ours - theirs).norm() <= tolerance * ours.norm()


@pytest.mark.parametrize(
    ("kind", "dtype"), [(torch.optim.AdamW, torch.float32), (FusedAdamW, torch.bfloat16)]
)
def test_it_takes_over_from_adamw(kind, dtype):
    first = stepped(kind, dtype)
    second = LeanAdamW(copies(first))
    second.load_state_dict(first.state_dict())
    assert "exp_avg" not in second.state[params_of(second)[0]]
    assert_moves_alike(first, second, 0.02)


def test_our_adamw_takes_over_from_it():
    first = stepped()
    second = FusedAdamW(copies(first))
    second.load_state_dict(first.state_dict())
    assert_moves_alike(first, second, 0.003)


def test_torchs_adamw_takes_over_from_it():
    first = stepped(dtype=torch.float32)
    second = torch.optim.AdamW(copies(first))
    second.load_state_dict(first.adamw_state_dict())
    assert_moves_alike(first, second, 1e-4)


def test_a_group_may_change_its_mind_about_its_state():
    first, second = stepped(), stepped()
    second.param_groups[0]["fp32_state"] = True
    assert_moves_alike(first, second, 0.003)
    second.param_groups[0]["fp32_state"] = False
    assert (
        advance(second).state[params_of(second)[0]].keys()
        == first.state[params_of(first)[0]].keys()
    )


def test_what_it_lacks_is_refused_before_anything_changes():
    with pytest.raises(ValueError, match="no amsgrad"):
        LeanAdamW(make_params(), amsgrad=True)
    with pytest.raises(ValueError, match="True or False"):
        LeanAdamW([{"params": make_params(), "fp32_state": "yes"}])
    with pytest.raises((DsAccelError, TypeError, ValueError), match="float16"):
        stepped(dtype=torch.float16)
    optimizer = stepped()
    before, damaged = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    damaged["state"][4]["scale"] = damaged["state"][4]["scale"][1:]
    for saved, message in [
        (stepped(FusedAdamW, amsgrad=True).state_dict(), "no amsgrad"),
        (stepped(torch.optim.Adam, weight_decay=0.1).state_dict(), "always decoupled"),
        (damaged, "scale of parameter 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
