"""The 1-bit optimizers against their simulations and torch.optim."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import ds_train
from support import onebit
from support.ranks import run_ranks

SHAPES = [(7, 5), (13,), (3, 2, 4)]
SIZES = [35, 13, 24]
COMMON = {"betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
SETTINGS = {
    "OneBitAdam": {"freeze_step": 4},
    "OneBitLamb": {"freeze_step": 4, "max_coeff": 1.5, "min_coeff": 0.1, "factor_min": 0.7},
    "ZeroOneAdam": {
        "var_freeze_step": 11,
        "var_update_scaler": 2,
        "local_step_scaler": 2,
        "local_step_clipper": 3,
    },
}
ZERO_ONE_STEPS = {"refresh_at": {1, 2, 4, 6, 10}, "synchronise_at": {12, 13, 15, 18, 21}}
STEPS = 22


def make_params(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    params = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in SHAPES]
    params[1].data.zero_()
    return params


def gradients(step, size):
    rows = torch.randn(size, sum(SIZES), generator=torch.Generator().manual_seed(step))
    rows *= torch.logspace(-3, 1, sum(SIZES))
    rows[:, 5:10] = 0  # an unused row
    return rows.bfloat16().float()


def set_grads(params, row):
    for param, grad in zip(params, row.split(SIZES), strict=True):
        param.grad = grad.view(param.shape).to(param.dtype).clone()


def weights_of(optimizer, params):
    return torch.cat([optimizer.state[p].get("master", p).detach().flatten() for p in params])


def beside_the_simulation(rank, changes):
    size = dist.get_world_size()
    for name, settings in SETTINGS.items():
        for dtype in (torch.float32, torch.bfloat16):
            params = make_params(rank, dtype)  # all must start from rank 0's
            optimizer = getattr(ds_train, name)(params, **COMMON, **settings)
            start = parameters_to_vector(make_params(0, dtype)).detach().double().numpy()
            simulation = getattr(onebit, name)(
                start, SIZES, size, **COMMON, **settings, **ZERO_ONE_STEPS
            )
            for step in range(STEPS):
                lr = optimizer.param_groups[0]["lr"] = 0.05 / (1 + step % 3)
                if step in changes:
                    simulation.b2, simulation.eps = changes[step]
                    optimizer.param_groups[0].update(betas=(0.8, simulation.b2), eps=simulation.eps)
                set_grads(params, gradients(step, size)[rank])
                optimizer.step()
                simulation.step(gradients(step, size).double().numpy(), lr)
                ours = weights_of(optimizer, params)
                message = f"{name} in {dtype} at step {step + 1}"
                np.testing.assert_allclose(ours, simulation.x[rank], atol=2e-5, err_msg=message)
                assert torch.equal(parameters_to_vector(params), ours.to(dtype))
            optimizer.synchronize()
            yield weights_of(optimizer, params).tolist()


def simulate(rank):
    changes = {2: (0.9, 1e-4), 7: (0.99, 1e-4), 8: (0.99, 1e-2)}  # of beta2 and eps
    return [*beside_the_simulation(rank, {}), *beside_the_simulation(rank, changes)]


@pytest.mark.parametrize(("size", "backend"), [(2, "gloo"), (3, "ds_shm")])
def test_each_agrees_with_its_simulation_and_ranks_end_equal(size, backend):
    first, *others = run_ranks(simulate, size, backend=backend)
    assert all(other == first for other in others)


def warm_up(rank):
    params, exact = make_params(), make_params(dtype=torch.float32)
    exact = [nn.Parameter(param.double()) for param in exact]

    def groups(members):
        return [{"params": members[:1], "lr": 0.3, "weight_decay": 0}, {"params": members[1:]}]

    ours = ds_train.OneBitAdam(groups(params), 0.1, **COMMON, freeze_step=6, max_grad_norm=2.0)
    theirs = torch.optim.AdamW(groups(exact), 0.1, **COMMON)
    for step in range(6):
        rows = gradients(step, 2)
        if step == 3:  # on one rank alone, no gradient counts as a zero
            rows[1, :35] = 0
        set_grads(params, rows[rank])
        set_grads(exact, rows.double().mean(0))
        if step in (0, 2):
            params[2].grad = exact[2].grad = None
        if (step, rank) == (3, 1):
            params[0].grad = None
        nn.utils.clip_grad_norm_(exact, 2.0)
        ours.step()
        theirs.step()
    return (parameters_to_vector(params) - parameters_to_vector(exact)).abs().max().item()


def test_the_warm_up_is_adamw_on_the_mean_gradient():
    assert max(run_ranks(warm_up, 2)) < 2e-6


def rows_that_sleep_and_wake(rank):
    for name, settings in SETTINGS.items():
        table, late, frozen = (
            nn.Embedding(9, 4),
            nn.Parameter(torch.ones(3)),
            nn.Parameter(torch.ones(5)),
        )
        optimizer = getattr(ds_train, name)([table.weight, late, frozen], 0.1, **settings)
        start = table.weight.detach().clone()
        for step in range(80):
            rows = [0, 1 + rank] + [5, 7] * (step > 20 and rank == 1)
            loss = (table(torch.tensor(rows)) - 3).square().sum() + frozen.sum()
            (loss + (late + 1).square().sum() if step > 25 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 30:
                optimizer.synchronize()
                at_freezing = frozen.requires_grad_(False).clone()
        optimizer.synchronize()
        assert torch.equal(table.weight[[3, 4, 6, 8]], start[[3, 4, 6, 8]]), name
        distances = [(w[[0, 1, 2, 5, 7]] - 3).norm(dim=1) for w in (table.weight, start)]
        assert (distances[0] < 0.7 * distances[1]).all() and (late < 0.5).all(), name
        assert torch.equal(frozen, at_freezing), name
        yield parameters_to_vector([table.weight, late]).tolist()


def sleep_and_wake(rank):
    return list(rows_that_sleep_and_wake(rank))


def test_unused_rows_stay_put_and_those_first_used_late_still_train():
    first, second = run_ranks(sleep_and_wake, 2)
    assert first == second


def travel_beside_idle_elements(rank):
    distances = []
    for name in ("OneBitAdam", "ZeroOneAdam"):
        table, frozen = (nn.Parameter(torch.zeros(500, 4)) for _ in range(2))
        optimizer = getattr(ds_train, name)([table, frozen], 0.01, **SETTINGS[name])
        for step in range(STEPS):
            (table[:8].sum() + (frozen.sum() if step < 2 else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()
        distances += (-table[:8]).flatten().tolist()
    return distances


def test_unused_rows_and_frozen_layers_do_not_shrink_the_other_steps():
    for distances in run_ranks(travel_beside_idle_elements, 2):  # Adam moves lr in each step
        assert distances == pytest.approx([STEPS * 0.01] * 64, rel=0.01)


def writing_between_synchronisations(rank):
    params = make_params()
    optimizer = ds_train.ZeroOneAdam(params, 0.01, **SETTINGS["ZeroOneAdam"])
    for step in range(17):
        if step == 16:
            params[0].data.fill_(5)
        set_grads(params, gradients(step, 2)[rank])
        optimizer.step()
    params[1].data.fill_(rank)
    optimizer.synchronize()
    assert (params[0] - 5).abs().max() < 0.1 and params[1].eq(0.5).all()
    for step in range(6):
        set_grads(params, gradients(step, 2)[rank])
        optimizer.step()
    optimizer.synchronize()
    return parameters_to_vector(params).tolist()


def test_weights_written_between_synchronisations_are_kept():
    first, second = run_ranks(writing_between_synchronisations, 2)
    assert first == second


def skipping(rank):
    for name, settings in SETTINGS.items():
        ends = []
        for poison in (None, torch.inf, torch.nan, 1e30):
            params = make_params()
            optimizer = getattr(ds_train, name)(params, 0.05, **COMMON, **settings)
            for step in range(STEPS):
                if poison:
                    set_grads(params, gradients(99, 2)[rank])
                    params[1].grad[3] = poison if rank == step % 2 else 0
                    optimizer.step()
                    assert optimizer.step_skipped
                set_grads(params, gradients(step, 2)[rank])
                optimizer.step()
                assert not optimizer.step_skipped
            ends.append(parameters_to_vector(params).tolist())
        assert all(end == ends[0] for end in ends), name
    return True


def test_a_non_finite_gradient_on_one_rank_leaves_no_trace_on_any():
    assert all(run_ranks(skipping, 2))


def with_a_scaler(rank):
    ends = []
    for scaler in (torch.amp.GradScaler("cpu", 1024.0), torch.amp.GradScaler("cpu", enabled=False)):
        params = make_params()
        optimizer = ds_train.OneBitAdam(params, freeze_step=2)
        for step in range(-scaler.is_enabled(), 5):
            row = gradients(abs(step), 2)[rank] * (torch.inf if (step, rank) == (-1, 0) else 1)
            scaler.scale(parameters_to_vector(params) @ row).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        ends.append(parameters_to_vector(params).tolist())
    return ends[0] == ends[1]


def test_a_grad_scaler_that_overflows_on_one_rank():
    assert all(run_ranks(with_a_scaler, 2))


def traffic(rank):
    sent = []

    def counted(real, position, share):
        def call(*arguments, **options):
            sent.append(share * arguments[position].nbytes)
            return real(*arguments, **options)

        return call

    dist.all_reduce, dist.all_gather = (
        counted(dist.all_reduce, 0, 1),
        counted(dist.all_gather, 1, 1),
    )
    dist.all_to_all_single = counted(dist.all_to_all_single, 1, 0.5)  # half stays at home
    params = [nn.Parameter(torch.randn(500)) for _ in range(200)]
    optimizer = ds_train.OneBitLamb(params, freeze_step=1)
    for _ in range(2):
        sent.clear()
        before = optimizer.bytes_sent
        for param in params:
            param.grad = torch.randn(500) + rank
        optimizer.step()
    return len(sent), sum(sent), optimizer.bytes_sent - before


def test_a_compressed_step_is_three_collectives_and_a_thirtieth_of_the_bytes():
    for collectives, measured, reported in run_ranks(traffic, 2):
        assert collectives == 3 and measured == reported <= 200 * 500 * 4 / 30


def refusals(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    from ds_accel import DsAccelError

    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    optimizer = ds_train.OneBitAdam(model.parameters())
    model(torch.randn(2, 3) + rank).sum().backward()
    before = parameters_to_vector(model.parameters())
    with pytest.raises(DsAccelError, match="wrapped in DistributedDataParallel"):
        optimizer.step()
    assert torch.equal(before, parameters_to_vector(model.parameters())) and not optimizer.state

    with pytest.raises(ValueError, match="ZeRO stages"):
        ds_train.ZeroOneAdam(fully_shard(nn.Linear(4, 4)).parameters())
    with pytest.raises(ValueError, match="ZeRO stages"):
        ZeroRedundancyOptimizer(make_params(), ds_train.OneBitAdam)
    with pytest.raises(ValueError, match=r"rank 1 has torch.float32 of shape \(3,\)"):
        ds_train.OneBitAdam([torch.zeros(2 + rank)])
    with pytest.raises(ValueError, match="rank 1 has freeze_step=2"):
        ds_train.OneBitAdam(make_params(), freeze_step=1 + rank)

    optimizer = ds_train.OneBitAdam(make_params())
    optimizer.param_groups[0]["params"] = [torch.zeros(36)]  # as DeepSpeed's ZeRO does
    with pytest.raises(DsAccelError, match="ZeRO stages"):
        optimizer.step()

    table = nn.Embedding(4, 2, sparse=rank == 1)
    optimizer = ds_train.OneBitAdam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    return True


def test_what_is_refused_is_refused_on_every_rank():
    assert all(run_ranks(refusals, 2))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("OneBitAdam", {"freeze_step": 0}, "freeze_step must be"),
        ("OneBitAdam", {"lr": -1}, "lr must be"),
        ("OneBitAdam", {"betas": (0.9, 1)}, "beta2 must be"),
        ("OneBitAdam", {"amsgrad": True}, "no amsgrad"),
        ("OneBitAdam", {"max_grad_norm": float("nan")}, "max_grad_norm must be"),
        ("OneBitLamb", {"min_coeff": 11}, "above max_coeff"),
        ("OneBitLamb", {"coeff_beta": 1}, "coeff_beta must be"),
        ("ZeroOneAdam", {"local_step_clipper": 1.5}, "local_step_clipper must be"),
    ],
)
def test_bad_settings(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ds_train, name)(make_params(), **options)
