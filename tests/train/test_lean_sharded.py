"""LeanAdamW through prepare(), and in checkpoints."""

import itertools
import json
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import ds_train
from ds_accel.optim import FusedAdamW, decode_lean_state
from ds_train import CheckpointError, LeanAdamW, load_checkpoint, save_checkpoint
from support.adam import assert_identical
from support.models import gathered, whole
from support.processes import ROOT
from support.ranks import run_ranks


def network():
    """No world size divides these, no shard is whole groups, and the last has a single row."""
    return nn.Sequential(nn.Linear(67, 65), nn.Tanh(), nn.Linear(65, 4099), nn.Linear(4099, 1))


def prepared(stage, kind=LeanAdamW, dtype=torch.bfloat16, offload=False, seed=0, **options):
    torch.manual_seed(seed)
    settings = {"lr": 1e-3 + seed, "max_grad_norm": 1.0, **options}
    return ds_train.prepare(network(), stage, dtype, offload, optimizer=kind, **settings)


def advance(pair, steps):
    model, optimizer = pair
    for step in steps:
        x = torch.randn(12, 67, generator=torch.Generator().manual_seed(step))
        mine = x.chunk(dist.get_world_size())[dist.get_rank()]
        (model(mine).float() - mine[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return pair


def decoded(model, optimizer):
    """Every weight and all state, as Adam would hold it, however it is spread over ranks."""
    state = getattr(optimizer, "optim", optimizer).state
    mine = {
        f"{name}/{key}": whole(value)
        for name, param in getattr(model, "module", model).named_parameters()
        for key, value in sorted(decode_lean_state(param, state.get(param, {})).items())
    }
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, mine)
    return gathered(model) | {key: value for share in shares for key, value in share.items()}


def assert_within_a_requantization(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if key.endswith("/exp_avg_sq"):
            torch.testing.assert_close(actual[key], value, rtol=0.07, atol=1e-37)
        elif key.endswith("/exp_avg"):
            assert (actual[key] - value).norm() <= 0.01 * value.norm(), key
        else:
            torch.testing.assert_close(actual[key], value, rtol=2**-15, atol=0)


def train_each_way(rank):
    start = gathered(prepared(0, dtype=torch.float32)[0])
    exact = gathered(advance(prepared(0, torch.optim.AdamW, torch.float32), range(4))[0])
    for stage, offload in itertools.product(range(4), [False, True]):
        pair = advance(prepared(stage, dtype=torch.float32, offload=offload), range(4))
        for name, weight in gathered(pair[0]).items():
            assert (weight - exact[name]).norm() < 0.03 * (exact[name] - start[name]).norm()
        states = getattr(pair[1], "optim", pair[1]).state.values()
        assert stage == 1 or sum("scale" in state for state in states) == 4
    return [decoded(*advance(prepared(stage), range(4))) for stage in (0, 1)]


def test_every_stage_follows_adamw_and_replicas_stay_identical():
    first, *others = run_ranks(train_each_way, 3)
    for result in others:
        assert_identical(result, first)


def resume(rank, folder):
    for stage, offload in [(0, False), (1, True), (2, False), (3, True)]:
        first = advance(prepared(stage, offload=offload), range(2))
        save_checkpoint(folder, *first)
        second = prepared(stage, offload=offload, seed=1)
        load_checkpoint(folder, *second)
        assert_identical(*(decoded(*advance(pair, range(2, 4))) for pair in (first, second)))

    first, second = advance(prepared(3), range(2)), advance(prepared(3), range(1))
    dcp.save(first[1].state_dict(), checkpoint_id=folder / "torch")
    dcp.load(saved := second[1].state_dict(), checkpoint_id=folder / "torch")
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(saved)
    assert_identical(decoded(*second), decoded(*first))


def test_resume_is_bit_exact_with_our_checkpoints_and_with_torchs(tmp_path):
    run_ranks(resume, 2, tmp_path)
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format"] == 2


SOURCES = {"lean-1": (1, LeanAdamW), "lean-3": (3, LeanAdamW), "adam-2": (2, FusedAdamW)}


def save_sources(rank, folder):
    saved = {}
    for name, (stage, kind) in SOURCES.items():
        pair = advance(prepared(stage, kind), range(2))
        save_checkpoint(folder / name, *pair)
        saved[name] = decoded(*pair)
    return saved


def load_sources(rank, folder, saved):
    targets = itertools.product((1, 2), (LeanAdamW, FusedAdamW, torch.optim.AdamW))
    for (name, expected), (stage, kind) in itertools.product(pickle.loads(saved).items(), targets):
        pair = prepared(stage, kind, seed=1)
        load_checkpoint(folder / name, *pair)
        check = assert_within_a_requantization if kind is LeanAdamW else assert_identical
        check(decoded(*pair), expected)
        large = [s for p, s in getattr(pair[1], "optim", pair[1]).state.items() if p.ndim == 2]
        assert all(("scale" in state) == (kind is LeanAdamW) for state in large)
        advance(pair, [2])


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_loading_at_another_world_size_and_to_or_from_adamw(tmp_path, before, after):
    saved = pickle.dumps(run_ranks(save_sources, before, tmp_path)[0])
    run_ranks(load_sources, after, tmp_path, saved)
    assert json.loads((tmp_path / "adam-2/checkpoint.json").read_text())["format"] == 2


def beside_another_optimizer(rank, folder):
    def make(groups, **options):
        (group,) = groups
        matrices, rest = ([p for p in group["params"] if p.ndim == n] for n in (2, 1))
        return [LeanAdamW(matrices, **options), torch.optim.SGD(rest, **options)]

    first, second = advance(prepared(3, make), range(2)), prepared(3, make, seed=1)
    save_checkpoint(folder, *first)
    load_checkpoint(folder, *second)
    assert_identical(*(gathered(advance(pair, range(2, 4))[0]) for pair in (first, second)))


def what_cannot_be_loaded(rank, folder):
    save_checkpoint(folder, *advance(prepared(0, FusedAdamW, amsgrad=True), [0]))
    pair = advance(prepared(0), range(2))
    before = decoded(*pair)
    with pytest.raises(CheckpointError, match="no amsgrad"):
        load_checkpoint(folder, *pair)
    assert_identical(decoded(*pair), before)

    by_columns = fully_shard(nn.Linear(66, 70, False), shard_placement_fn=lambda _: Shard(1))
    optimizer = LeanAdamW(by_columns.parameters())
    by_columns(torch.randn(3, 66)).sum().backward()
    optimizer.step()
    before = decoded(by_columns, optimizer)
    save_checkpoint(folder, by_columns, optimizer)
    load_checkpoint(folder, by_columns, optimizer)
    assert_identical(decoded(by_columns, optimizer), before)
    with pytest.raises(CheckpointError, match="only if it is split by rows"):
        load_checkpoint(folder, *ds_train.prepare(nn.Linear(66, 70, False), optimizer=LeanAdamW))


@pytest.mark.parametrize("check", [beside_another_optimizer, what_cannot_be_loaded])
def test_unusual_setups(tmp_path, check):
    run_ranks(check, 2, tmp_path)


def open_format_2(rank):
    """Written on 2 ranks at stage 3, from weights of 1 and one step on gradients of 1 to 67.

    It stands for what users have on disk, so it must never be regenerated.
    """
    pair = ds_train.prepare(nn.Linear(67, 63), 0, torch.bfloat16)
    extra = load_checkpoint(ROOT / "tests/fixtures/checkpoint-format-2", *pair)
    return extra, decoded(*pair)


def test_format_2_still_opens():
    ((extra, tensors),) = run_ranks(open_format_2, 1)
    assert extra == {"step": 1}
    grad = torch.arange(1.0, 68).expand(63, 67)
    expected = {"master": (grad * 0 + 0.999, 4e-5), "exp_avg": (0.1 * grad, 0.03)}
    for key, (value, tolerance) in (expected | {"exp_avg_sq": (0.001 * grad**2, 0.07)}).items():
        torch.testing.assert_close(tensors[f"weight/{key}"], value, rtol=tolerance, atol=0)
