import itertools
import json
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ds_train
from ds_accel.optim import FusedAdamW
from ds_train import CheckpointError, load_checkpoint, save_checkpoint
from ds_train._checkpoint import folder as disk
from support.adam import assert_identical, snapshot
from support.models import Awkward, batch, gathered, groups_of, loss_of, whole
from support.processes import ROOT
from support.ranks import run_ranks


def prepared(stage, dtype=torch.bfloat16, offload=False, seed=0):
    torch.manual_seed(seed)
    model = Awkward()
    model.head.register_forward_pre_hook(lambda _, args: nn.functional.dropout(args[0], 0.2))
    return ds_train.prepare(
        model, stage, dtype, offload, params=groups_of(model), lr=0.01 + seed, max_grad_norm=1.0
    )


def advance(model, optimizer, steps):
    for step in steps:
        loss_of(model, batch(step).chunk(dist.get_world_size())[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()


def everything(model, optimizer):
    """The whole model and optimizer state, however it is spread over ranks."""
    names = {param: name for name, param in getattr(model, "module", model).named_parameters()}
    state = getattr(optimizer, "optim", optimizer).state
    mine = {
        f"{name}/{key}": whole(value)
        for param, name in names.items()
        for key, value in sorted(state.get(param, {}).items())
    }
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, mine)
    return gathered(model) | {key: value for share in shares for key, value in share.items()}


def resume(rank, folder):
    pairs = []
    for stage, dtype in itertools.product(range(4), [torch.float32, torch.bfloat16]):
        first = prepared(stage, dtype, offload=stage == 3)
        torch.manual_seed(rank)
        advance(*first, range(2))
        save_checkpoint(folder, *first, extra={"step": 2})
        advance(*first, range(2, 4))
        second = prepared(stage, dtype, offload=stage == 3, seed=1)
        assert load_checkpoint(folder, *second) == {"step": 2}
        advance(*second, range(2, 4))
        pairs.append((everything(*first), everything(*second)))
    return pairs


def test_resume_is_bit_exact_dropout_included(tmp_path):
    for straight, resumed in run_ranks(resume, 2, tmp_path)[1]:
        assert_identical(resumed, straight)
    assert len(list(tmp_path.iterdir())) == 2  # the manifest, and only the latest data


def save_each_stage(rank, folder):
    saved = []
    for stage in range(4):
        pair = prepared(stage)
        advance(*pair, range(2))
        save_checkpoint(folder / str(stage), *pair)
        saved.append(everything(*pair))
    return saved


def load_at_each_stage(rank, folder, saved):
    for source, stage in itertools.product(range(4), range(4)):
        pair = prepared(stage, seed=1)
        load_checkpoint(folder / str(source), *pair)
        assert_identical(everything(*pair), pickle.loads(saved)[source])
        advance(*pair, [0])
    return pair[1].param_groups[0]["lr"]


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_loading_at_another_stage_and_world_size(tmp_path, before, after):
    saved = pickle.dumps(run_ranks(save_each_stage, before, tmp_path)[0])
    assert run_ranks(load_at_each_stage, after, tmp_path, saved) == [0.01] * after


def fail_to_save(rank, folder, how):
    pair = prepared(2)
    advance(*pair, [0])
    save_checkpoint(folder, *pair, extra="good")
    advance(*pair, [1])
    if how == "full disk":
        if rank == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(CheckpointError, match="nothing was saved"):
            save_checkpoint(folder, *pair, extra="bad")
        return len(list(folder.iterdir()))
    owner = Path if how == "replace" else os if how == "fsync" else disk
    setattr(owner, how, lambda *_: os.killpg(0, signal.SIGKILL))
    return save_checkpoint(folder, *pair, extra="bad")


@pytest.mark.parametrize("how", ["full disk", "fsync", "checksum", "replace"])
def test_a_full_disk_or_a_kill_at_any_point_leaves_the_previous_checkpoint(tmp_path, how):
    results = run_ranks(fail_to_save, 2, tmp_path, how, dying=[0, 1])
    assert results == ([2, 2] if how == "full disk" else [None, None])
    model = Awkward()
    assert load_checkpoint(tmp_path, model) == "good"
    save_checkpoint(tmp_path, model, FusedAdamW(model.parameters()))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.fixture
def saved(tmp_path):
    model = Awkward()
    optimizer = FusedAdamW(groups_of(model))
    for step in range(2):
        save_checkpoint(tmp_path, model, optimizer)
        loss_of(model, batch(step)).backward()
        optimizer.step()
    return model, optimizer


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def from_the_future(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/*.distcp", flip_a_bit, "fails its checksum"),
        ("*/.metadata", lambda path: path.write_bytes(b""), "fails its checksum"),
        ("*/rest.pt", Path.unlink, "is missing"),
        ("data-*", shutil.rmtree, "is missing"),
        ("checkpoint.json", lambda path: path.write_text("{"), "is damaged"),
        ("checkpoint.json", Path.unlink, "no checkpoint"),
        ("checkpoint.json", from_the_future, "format 3.*upgrade"),
    ],
)
def test_damage_is_named_before_anything_changes(tmp_path, saved, pattern, damage, message):
    damage(next(tmp_path.glob(pattern)))
    before = snapshot(saved[1])
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path, *saved)
    assert_identical(snapshot(saved[1]), before)


def test_things_that_do_not_fit(tmp_path, saved):
    model, optimizer = saved
    with pytest.raises(CheckpointError, match="other parameter groups"):
        load_checkpoint(tmp_path, model, FusedAdamW(model.parameters()))
    with pytest.raises(CheckpointError, match="may hold only"):
        save_checkpoint(tmp_path, model, optimizer, extra=tmp_path)
    with pytest.raises(CheckpointError, match="has no bias"):
        load_checkpoint(tmp_path, nn.Linear(1, 1))
    model.rare = nn.Linear(10, 11)
    with pytest.raises(CheckpointError, match=r"rare.weight has shape \(10, 10\)"):
        load_checkpoint(tmp_path, model)


def open_format_1(rank):
    """Written on 2 ranks at stage 3, from weights of 1 and one step on gradients of 1.

    It stands for what users have on disk, so it must never be regenerated.
    """
    model, optimizer = ds_train.prepare(nn.Linear(2, 3), 1, torch.bfloat16)
    extra = load_checkpoint(ROOT / "tests/fixtures/checkpoint-format-1", model, optimizer)
    return extra, optimizer.param_groups[0]["lr"], everything(model, optimizer)


def test_format_1_still_opens():
    ((extra, lr, tensors),) = run_ranks(open_format_1, 1)
    assert (extra, lr) == ({"step": 1}, 0.5)
    expected = {"": 0.5, "/master": 0.5, "/exp_avg": 0.1, "/exp_avg_sq": 0.001, "/step": 1}
    assert len(tensors) == 2 * len(expected)
    for name, (key, value) in itertools.product(["weight", "bias"], expected.items()):
        assert tensors[name + key].unique().tolist() == [pytest.approx(value)]


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_a_modules_extra_state_is_restored(tmp_path):
    model, fresh = Counting(1, 1), Counting(1, 1)
    model.count = 5
    save_checkpoint(tmp_path, model, FusedAdamW(model.parameters()))
    load_checkpoint(tmp_path, fresh)
    assert fresh.count == 5
