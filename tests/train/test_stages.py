"""Every stage, on any number of ranks, trains as one process does."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist

import ds_train
from ds_accel import ops
from ds_cpu._library import best_variant
from support.adam import assert_identical
from support.models import Awkward, batch, gathered, groups_of, loss_of
from support.ranks import run_ranks

STEPS, CLIP = 4, 0.25
# A large eps makes Adam sensitive to the gradients' scale, and calm where they are near zero.
SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-3}
DTYPES = [torch.float32, torch.bfloat16]
ACCUMULATIONS = [(1, False), (4, False), (4, True)]  # passes, and whether under no_sync


def train(rank, stage, dtype, passes, no_sync):
    torch.manual_seed(rank)  # only rank 0's weights may count
    model = Awkward()
    model, optimizer = ds_train.prepare(
        model, stage, dtype, params=groups_of(model), max_grad_norm=CLIP, **SETTINGS
    )
    grads, norms = [], []
    for step in range(STEPS):
        for number, part in enumerate(batch(step).chunk(dist.get_world_size())[rank].chunk(passes)):
            with model.no_sync() if no_sync and number < passes - 1 else contextlib.nullcontext():
                (loss_of(model, part) / passes).backward()
        optimizer.step()
        grads.append(gathered(model, lambda param: param.grad))  # what the step consumed
        norms.append(float(optimizer.grad_norm))
        optimizer.zero_grad()
    return gathered(model), grads, norms


def train_every_way(rank):
    with ops.pin("adam", f"cpu-{best_variant()}"):
        ways = itertools.product(range(4), DTYPES, ACCUMULATIONS)
        return {(stage, dtype, way): train(rank, stage, dtype, *way) for stage, dtype, way in ways}


@functools.cache
def results(size):
    return run_ranks(train_every_way, size, DS_CPU_FAST_BF16="1")


@functools.cache
def oracle(dtype):
    torch.manual_seed(0)
    model = Awkward().to(dtype).double()
    start, optimizer = gathered(model), torch.optim.AdamW(groups_of(model), **SETTINGS)
    grads, norms = [], []
    for step in range(STEPS):
        loss_of(model, batch(step)).backward()
        grads.append(gathered(model, lambda param: param.grad))
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > CLIP
    return start, gathered(model), grads, norms


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("way", ACCUMULATIONS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("size", [1, 2, 3])
def test_matches_one_process_in_float64(size, stage, dtype, way):
    by_rank = [result[stage, dtype, way] for result in results(size)]
    assert_identical([r[0] for r in by_rank[1:]], [r[0] for r in by_rank[:-1]])
    weights, grads, norms = by_rank[0]
    start, exact_weights, exact_grads, exact_norms = oracle(dtype)
    tolerance = 2e-5 if dtype == torch.float32 else 0.06
    assert norms == pytest.approx(exact_norms, rel=tolerance / 3)
    for step, name in itertools.product(range(STEPS), weights):
        actual, expected = grads[step][name], exact_grads[step][name]
        assert (actual is None) == (expected is None), (step, name)
        if expected is not None and expected.numel() > 1:
            assert error(actual, expected) < tolerance, (step, name)
    for name, weight in weights.items():
        assert weight.dtype == dtype
        moved = exact_weights[name] - start[name]
        if not moved.any():
            assert torch.equal(weight.double(), start[name]), name
        else:
            rounding = torch.finfo(dtype).eps * exact_weights[name].norm()
            assert (weight - exact_weights[name]).norm() < tolerance * moved.norm() + rounding, name


def poison_one_rank(rank):
    skips = []
    for stage, offload in itertools.product(range(4), [False, True]):
        model, optimizer = ds_train.prepare(Awkward(), stage, offload=offload, max_grad_norm=1.0)
        for poisoned in (False, True, False):
            before = gathered(model)
            loss_of(model, batch(0).chunk(3)[rank]).backward()
            owned = getattr(optimizer, "optim", optimizer).param_groups[0]["params"]
            # After the reduction, so that from stage 1 on, no other rank can see it.
            if poisoned and (rank == 1 or stage == 0):
                grad = next(p.grad for p in owned if p.grad is not None and p.numel() > 100)
                getattr(grad, "_local_tensor", grad)[0, 0] = torch.inf
            optimizer.step()
            optimizer.zero_grad()
            unchanged = all(map(torch.equal, gathered(model).values(), before.values()))
            skips.append((optimizer.step_skipped, unchanged))
    return skips


def test_all_ranks_skip_a_non_finite_step_together():
    expected = [(False, False), (True, True), (False, False)] * 8
    assert run_ranks(poison_one_rank, 3) == [expected] * 3
