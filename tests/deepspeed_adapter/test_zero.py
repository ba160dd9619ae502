"""ZeRO on the real DeepSpeed: 2 ranks, no compiler on PATH, against single-process torch."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from support.under_deepspeed import count_native_calls, import_deepspeed, run_deepspeed_ranks

ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}
CASES = list(itertools.product(range(4), ["fp32", "bf16"], [False, True]))
VARIATIONS = {
    "overlap": {"zero_optimization": {"stage": 3, "overlap_comm": True, "sub_group_size": 300}},
    "accumulate": {"zero_optimization": {"stage": 2}, "wall_clock_breakdown": True},
    "checkpointing": {"zero_optimization": {"stage": 3}},
}
STEPS = 4


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 33), nn.LayerNorm(33), nn.Tanh(), nn.Linear(33, 5))


def loss_of(model, step, rank, dtype):
    data = torch.randn(8, 21, generator=torch.Generator().manual_seed(2 * step + rank))
    return 3 * (model(data[:, :16].to(dtype).requires_grad_()) - data[:, 16:]).square().mean()


def single_process(idle_steps=0):
    model = build().double()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(-idle_steps, STEPS):
        optimizer.zero_grad()
        loss = sum(loss_of(model, abs(step), rank, torch.float64) for rank in range(2)) / 2
        (loss * (step >= 0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def train(deepspeed, rank, calls, settings, checkpointed=False, passes=1):
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": passes,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_clipping": 1.0,
        **copy.deepcopy(settings),
    }
    model = build()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    if checkpointed:
        inner = model[0].forward
        model[0].forward = lambda x: deepspeed.checkpointing.checkpoint(inner, x)
    calls.clear()
    for step, _ in itertools.product(range(STEPS), range(passes)):
        engine.backward(loss_of(engine, step, rank, model[0].weight.dtype))
        engine.step()
    seen = dict(calls)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = parameters_to_vector(model.parameters()).detach().double()
    return weights, seen, torch.distributed.get_backend(engine.data_parallel_group)


def settings_for(stage, dtype, offload):
    zero = {"stage": stage, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}
    return {"zero_optimization": zero, "bf16": {"enabled": dtype == "bf16"}}


def train_all(rank):
    deepspeed, calls = import_deepspeed(rank), count_native_calls()
    results = {case: train(deepspeed, rank, calls, settings_for(*case)) for case in CASES}
    for name, settings in VARIATIONS.items():
        options = name == "checkpointing", 2 if name == "accumulate" else 1
        results[name] = train(deepspeed, rank, calls, settings, *options)
    lean = settings_for(2, "bf16", True)
    lean["bf16"].update(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
    results["no masters"] = train(deepspeed, rank, calls, lean)
    return results


@pytest.fixture(scope="module")
def trained():
    return run_deepspeed_ranks(train_all, 2, DS_CPU_FAST_BF16="1")


def check(results, expected, tolerance, function):
    (weights, calls, backend), (others, *_) = results
    moved = expected - parameters_to_vector(build().parameters()).detach()
    assert torch.equal(weights, others)
    assert (weights - expected).norm() < tolerance * moved.norm()
    assert calls[function] >= STEPS and calls["shared memory"] >= STEPS
    assert backend == "ds_shm"


@pytest.mark.parametrize(("stage", "dtype", "offload"), CASES)
def test_matches_one_process_on_our_kernels(trained, stage, dtype, offload):
    # In bf16 at stage 0, DeepSpeed starts with a step on zero gradients.
    expected = single_process(idle_steps=int((stage, dtype) == (0, "bf16")))
    results = [rank[stage, dtype, offload] for rank in trained]
    function = "ds_bare_adam" if offload else "ds_adam_update"
    check(results, expected, 1e-4 if dtype == "fp32" else 0.05, function)


@pytest.mark.parametrize("name", VARIATIONS)
def test_other_features_of_the_engine(trained, name):
    check([rank[name] for rank in trained], single_process(), 1e-4, "ds_adam_update")


def test_bf16_weights_and_moments_with_no_masters(trained):
    check([rank["no masters"] for rank in trained], single_process(), 0.1, "ds_bare_adam")


def train_on_the_programs_own_gloo(rank):
    deepspeed, calls = import_deepspeed(rank), count_native_calls()
    torch.distributed.init_process_group("gloo")
    result = train(deepspeed, rank, calls, settings_for(2, "fp32", False))
    calls.clear()
    deepspeed.comm.inference_all_reduce(values := torch.ones(3))
    assert values.tolist() == [2, 2, 2] and calls["shared memory"] == 1
    return result


def test_a_program_that_asks_for_gloo_still_gets_shared_memory_for_zero():
    results = run_deepspeed_ranks(train_on_the_programs_own_gloo, 2)
    check(results, single_process(), 1e-4, "ds_adam_update")
