"""What only the native kernel can get wrong: bounds, rounding, threads and 64-bit counts."""

import pytest
import torch

from ds_accel import ops
from ds_accel.optim import FusedAdamW
from ds_cpu import _headers
from ds_cpu._library import runnable_variants
from support.adam import (
    DTYPES,
    Twins,
    assert_identical,
    check_huge_step,
    make_params,
    set_grads,
    snapshot,
)

GUARD = 64


def trained(dtype):
    torch.manual_seed(0)
    params = make_params([(100_003,), (5,), (16_384,), (70_001,)], dtype)
    params[1].data.fill_(1e-40)
    optimizer = FusedAdamW(params, max_grad_norm=1.0)
    for scale in (1.0, 1e-20, 1e-3):
        set_grads(params, scale)
        optimizer.step()
    return snapshot(optimizer), optimizer.grad_norm


@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_outside_the_tensors_is_read_or_written(native_kernel, dtype):
    for size in [*range(1, 35), 63, 65, 127, 16_385]:
        kinds = [dtype, dtype] + [torch.float32] * 4
        buffers = [torch.full((size + 2 * GUARD,), 777.0, dtype=kind) for kind in kinds]
        param, grad, first, second, master, peak = ([b[GUARD:-GUARD].fill_(1)] for b in buffers)
        masters = () if dtype == torch.float32 else master
        tensors = ops.AdamTensors(param, grad, first, second, [torch.zeros(())], masters, peak)
        outcome = ops.adam(tensors, ops.AdamConfig(lr=9.0), max_grad_norm=1.0)
        assert float(outcome.grad_norm) == pytest.approx(size**0.5)
        assert (param[0] < 0).all()
        for buffer in buffers:
            assert (torch.cat([buffer[:GUARD], buffer[-GUARD:]]) == buffer.new_tensor(777)).all()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_widens_exactly_and_ties_round_to_even(native_kernel, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    middles = ((values[:-1].double() + values[1:].double()) / 2).float()
    extremes = torch.tensor([65519.9, 65520, 7e4, 3.4e38, 1e-45])
    wanted = torch.cat([middles, middles.nextafter(2 * middles), middles * (1 - 2**-23), extremes])
    param, master = wanted.to(dtype), wanted.clone()
    grad = values.repeat(4)[: len(wanted)]
    first, second = torch.zeros_like(wanted), torch.zeros_like(wanted)
    tensors = ops.AdamTensors(
        [param], [torch.zeros_like(grad)], [first], [second], [torch.zeros(())], [master]
    )
    ops.adam(tensors, ops.AdamConfig(lr=0))
    assert_identical((param, master), (wanted.to(dtype), wanted))
    ops.adam(tensors._replace(grads=[grad]), ops.AdamConfig(beta1=0))
    assert_identical(first, grad.float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("flush", [False, True])
def test_results_do_not_depend_on_the_thread_count(native_kernel, threads, dtype, flush):
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        torch.manual_seed(0)
        params = make_params([(100_003,), (5,), (16_384,), (70_001,)], dtype)
        optimizer = FusedAdamW(params, max_grad_norm=1.0)
        for scale in (1e-19, 1.0):
            set_grads(params, scale)
            torch.set_flush_denormal(flush)
            optimizer.step()
            torch.set_flush_denormal(False)
            results.append((snapshot(optimizer), optimizer.grad_norm))
    assert_identical(results[2:], results[:2] * 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_variants_give_the_same_bits(dtype):
    results = []
    for variant in runnable_variants():
        with ops.pin("adam", f"cpu-{variant}"):
            results.append(trained(dtype))
    assert_identical(results[1:], results[:-1])


def test_a_step_allocates_nothing_in_proportion_to_the_model(native_kernel):
    twins = Twins(make_params([(2**18,)], torch.bfloat16), clip=1.0)
    twins.run(1)
    with torch.profiler.profile(profile_memory=True) as profile:
        twins.ours.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1024


def test_counts_beyond_two_to_the_31():
    with ops.pin("adam", f"cpu-{runnable_variants()[-1]}"):
        check_huge_step()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.t_(),
        lambda t: t.unsqueeze_(0),
        lambda t: t.resize_(1, 4),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: setattr(t, "data", t.view(torch.int32)),
        lambda t: setattr(t, "data", t.clone()),
    ],
)
def test_the_native_guard_notices_each_change(change):
    tensors = [torch.ones(()), torch.ones(4, 4)]
    unchanged = _headers.guard(tensors)
    assert unchanged(tensors) and not unchanged([None, tensors[1]]) and not unchanged(tensors[::-1])
    change(tensors[1])
    assert not unchanged(tensors)
