"""What a checkpoint takes beside weights and Adam's state, and what it leaves out."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ds_train
from ds_train import CheckpointError, load_checkpoint, save_checkpoint
from support.adam import assert_identical
from support.models import Awkward, gathered, whole
from support.processes import ROOT
from support.ranks import run_ranks


def save_an_average(rank, folder):
    model, optimizer = ds_train.prepare(Awkward(), 3)
    average = {name: param.detach() * 2 for name, param in model.named_parameters()}
    save_checkpoint(
        folder, model, optimizer, {"average": average, "both": (1, [average["rare.bias"]])}
    )
    return {name: whole(tensor) for name, tensor in average.items()}


def load_an_average(rank, folder):
    model, optimizer = ds_train.prepare(Awkward(), 2)
    extra = load_checkpoint(folder, model, optimizer)
    assert torch.equal(whole(extra["both"][1][0]), whole(extra["average"]["rare.bias"]))
    return {n: whole(extra["average"][n] - param + param) for n, param in model.named_parameters()}


def test_sharded_extras_come_back_at_another_world_size_and_whole(tmp_path):
    saved = run_ranks(save_an_average, 2, tmp_path)[0]
    assert_identical(run_ranks(load_an_average, 3, tmp_path)[2], saved)
    assert_identical(load_checkpoint(tmp_path, Awkward())["average"], saved)


def test_numpy_scalars(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(0.25))
    extra = {np.int64(3): [np.float32(0.5), (np.bool_(True),)], "name": np.str_("a")}
    save_checkpoint(tmp_path, model, optimizer, extra)
    optimizer.param_groups[0]["lr"] = 1
    assert load_checkpoint(tmp_path, model, optimizer) == {3: [0.5, (True,)], "name": "a"}
    assert optimizer.param_groups[0]["lr"] == 0.25
    with pytest.raises(CheckpointError, match="state of SGD, not of Adam"):
        load_checkpoint(tmp_path, model, torch.optim.Adam(model.parameters()))


class Fragile(nn.Linear):
    broken = False

    def state_dict(self, **options):
        if self.broken:
            raise KeyError("in my state_dict")
        return super().state_dict(**options)


def fail_on_one_rank(rank, folder):
    model, optimizer = ds_train.prepare(Fragile(2, 2), 3)
    save_checkpoint(folder, model, optimizer, "good")
    with pytest.raises(CheckpointError, match="same sharded extras"):
        save_checkpoint(folder, model, optimizer, None if rank else model.bias.detach())
    with pytest.raises(CheckpointError, match="not the model's"):
        save_checkpoint(folder, model, torch.optim.SGD([torch.ones(1)]) if rank else optimizer)
    model.broken = rank == 1
    for function in (save_checkpoint, load_checkpoint):
        with pytest.raises(CheckpointError, match="in my state_dict"):
            function(folder, model, optimizer)
    model.broken = False
    return load_checkpoint(folder, model, optimizer)


def test_an_error_on_one_rank_raises_on_all(tmp_path):
    assert run_ranks(fail_on_one_rank, 2, tmp_path, timeout=10) == ["good"] * 2


def stack(wrap=lambda block: block):
    return nn.Sequential(wrap(nn.Linear(2, 3)), nn.Linear(3, 1))


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_wrappers_leave_no_names_and_released_checkpoints_that_have_them_open(tmp_path, wrap):
    """The fixture is from weights of 1 and a step on gradients of 1. Never regenerate it."""
    model = stack(wrap)
    optimizer = torch.optim.AdamW(model.parameters())
    load_checkpoint(ROOT / "tests/fixtures/checkpoint-format-1-wrapped", model, optimizer)
    save_checkpoint(tmp_path, torch.compile(model), optimizer)
    for file in [*tmp_path.glob("*/.metadata"), *tmp_path.glob("*/rest.pt")]:
        assert b"_orig_mod" not in file.read_bytes() and b"_wrapped_" not in file.read_bytes()
    plain = stack()
    load_checkpoint(tmp_path, plain, optimizer := torch.optim.AdamW(plain.parameters()))
    for param in plain.parameters():
        assert param.unique().tolist() == [pytest.approx(0.5)]
        assert optimizer.state[param]["exp_avg"].unique().tolist() == [pytest.approx(0.1)]


def leave_out_frozen(rank, folder):
    def prepared(stage, dtype=None):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(301, 301).requires_grad_(False), nn.Linear(301, 1))
        return net, *ds_train.prepare(net, stage, dtype)

    net, model, optimizer = prepared(3)
    model(torch.ones(301)).sum().backward()
    optimizer.step()
    net[1].bias.requires_grad_(False)  # trained first, so it must be kept
    save_checkpoint(folder, model, optimizer, exclude_frozen=True)
    net, other, optimizer = prepared(1)
    load_checkpoint(folder, other, optimizer)
    assert_identical(gathered(other), gathered(model))
    load_checkpoint(folder, prepared(2, torch.bfloat16)[1])
    net[0].weight[300, 5] += 0.01
    with pytest.raises(CheckpointError, match=r"has another 0\.weight"):
        load_checkpoint(folder, other, optimizer)
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def test_frozen_weights_can_be_left_out(tmp_path):
    assert run_ranks(leave_out_frozen, 2, tmp_path)[0] < 301 * 301 * 4 / 5
