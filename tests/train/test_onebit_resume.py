"""Resuming the 1-bit optimizers, from state dicts and from checkpoints."""

import io
import itertools
import json
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import ds_train
from support.processes import ROOT, run_cli
from support.ranks import run_program, run_ranks

FROZEN = ROOT / "tests/fixtures/checkpoint-format-1-compressed"
SETTINGS = {
    "OneBitAdam": {"freeze_step": 3},
    "OneBitLamb": {"freeze_step": 3},
    "ZeroOneAdam": {"var_freeze_step": 4, "var_update_scaler": 1, "local_step_scaler": 1},
}


def start(name, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(30, 6), nn.Linear(6, 5)).to(dtype)
    return model, getattr(ds_train, name)(
        model.parameters(), 0.01, weight_decay=0.1, **SETTINGS[name]
    )


def train(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        model(torch.randint(30, (4,), generator=generator)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return parameters_to_vector(model.parameters()).tolist()


def from_state_dicts(rank):
    for name in SETTINGS:
        for stop, dtype in [
            (0, torch.float32),
            (2, torch.bfloat16),
            (8, torch.float32),
            (8, torch.bfloat16),
        ]:
            model, optimizer = start(name, dtype)
            train(model, optimizer, range(stop))
            torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            expected = train(model, optimizer, range(stop, 20))
            weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            model, optimizer = start(name, dtype, seed=1)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            assert train(model, optimizer, range(stop, 20)) == expected, (name, stop)
    with pytest.raises(ValueError, match="that of ZeroOneAdam, not of OneBitAdam"):
        start("OneBitAdam")[1].load_state_dict(state)
    with pytest.warns(UserWarning, match="goes on under .*'var_freeze_step': 100000"):
        ds_train.ZeroOneAdam(model.parameters()).load_state_dict(state)
    state["state"][1]["momentum"] = torch.zeros(2)
    with pytest.raises(ValueError, match="momentum of parameter 1 has shape"):
        optimizer.load_state_dict(state)
    return optimizer.state_dict()["compression"]["step"]


def test_state_dicts_resume_bit_exactly_even_between_synchronisations():
    assert run_ranks(from_state_dicts, 2) == [20, 20]


def save(rank, folder):
    ends = []
    for name in SETTINGS:
        model, optimizer = start(name)
        train(model, optimizer, range(8))
        ds_train.save_checkpoint(folder / name, model, optimizer)
        train(model, optimizer, range(8, 16))
        optimizer.synchronize()
        ends.append(train(model, optimizer, []))
    return ends


def load(rank, folder):
    ends, warned = [], []
    for name in SETTINGS:
        model, optimizer = start(name, seed=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ds_train.load_checkpoint(folder / name, model, optimizer)
        warned.append(any("error buffers are reset" in str(w.message) for w in caught))
        assert ("worker_error" in optimizer.state_dict()["compression"]) != warned[-1]
        train(model, optimizer, range(8, 16))
        optimizer.synchronize()
        ends.append(train(model, optimizer, []))
    with pytest.raises(ds_train.CheckpointError, match="of OneBitAdam, not of ZeroOneAdam"):
        ds_train.load_checkpoint(folder / "OneBitAdam", model, optimizer)
    with pytest.raises(ds_train.CheckpointError, match="of OneBitAdam, not of Adam"):
        ds_train.load_checkpoint(folder / "OneBitAdam", model, torch.optim.Adam(model.parameters()))
    return ends, warned


def test_checkpoints_resume_bit_exactly_or_at_another_size_with_a_warning(tmp_path):
    expected = run_ranks(save, 2, tmp_path)[0]
    assert run_ranks(load, 2, tmp_path) == [(expected, [False] * 3)] * 2
    first, *others = run_ranks(load, 3, tmp_path)
    assert first[1] == [True] * 3 and others == [first] * 2
    torch.testing.assert_close(torch.tensor(first[0]), torch.tensor(expected), atol=0.25, rtol=0)


def test_the_command_trains_compressed_and_reports_its_traffic():
    small = ["--steps", "60", "--width", "32", "--layers", "1", "--ranks", "2", "--json"]
    report = json.loads(
        run_program(2, "ds-accel", "train", *small, "--optimizer", "zero-one-adam").stdout
    )
    assert report["held_out_loss"]["60"] < report["held_out_loss"]["0"] - 1.5
    assert report["bytes_sent"] < report["bytes_uncompressed"] / 4
    refused = run_cli("train", "--optimizer", "onebit-adam", "--stage", "1", check=False)
    assert "cannot be sharded" in refused.stderr


@pytest.mark.soak
@pytest.mark.parametrize(
    ("plain", "compressed"),
    [("adamw", ["onebit-adam", "zero-one-adam"]), ("lamb", ["onebit-lamb"])],
)
def test_each_ends_within_three_percent_of_its_counterpart(plain, compressed):
    def final_loss(name):
        done = run_cli("train", "--ranks", "2", "--json", "--optimizer", name)
        return json.loads(done.stdout)["held_out_loss"]["300"]

    assert max(map(final_loss, compressed)) < 1.03 * final_loss(plain)


def go_on_from_the_frozen_checkpoint(rank):
    model, optimizer = start("ZeroOneAdam", torch.float32, seed=1)
    expected = ds_train.load_checkpoint(FROZEN, model, optimizer)["weights at step 12"]
    train(model, optimizer, range(8, 12))
    optimizer.synchronize()
    return train(model, optimizer, []) == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_of_format_1_still_resumes():
    assert all(run_ranks(go_on_from_the_frozen_checkpoint, 2))


def under_a_schedule(model, optimizer, steps):
    """As with a scheduler, the settings change between a step and the save that follows it."""
    for step in steps:
        train(model, optimizer, [step])
        optimizer.param_groups[0].update(betas=(0.9, 0.99 - step / 50), eps=10.0 ** -(4 + step % 3))
    optimizer.synchronize()
    return parameters_to_vector(model.parameters()).tolist()


def with_changing_settings(rank, folder):
    results = []
    for name, stop in itertools.product(SETTINGS, (2, 8)):
        under_a_schedule(*(first := start(name, torch.float32)), range(stop))
        ds_train.save_checkpoint(folder, *first)
        ds_train.load_checkpoint(folder, *(second := start(name, torch.float32, seed=1)))
        results.append(under_a_schedule(*first, range(stop, 16)))
        assert under_a_schedule(*second, range(stop, 16)) == results[-1], (name, stop)
    return results


def test_changing_betas_and_eps_keeps_ranks_equal_and_resumes_exact(tmp_path):
    first, second = run_ranks(with_changing_settings, 2, tmp_path)
    assert first == second
