"""A checkpoint's folder is shared with the user's files and with other processes."""

import os
import signal
import time

import pytest
import torch
from torch import nn

from ds_train import CheckpointError, load_checkpoint, save_checkpoint
from ds_train._checkpoint import folder as disk
from support.ranks import run_ranks


def pair():
    model = nn.Linear(8, 8)
    return model, torch.optim.Adam(model.parameters())


def test_the_users_files_survive(tmp_path):
    save_checkpoint(tmp_path, *pair())
    mine = [
        tmp_path / "data-0123456789abcdef/rest.pt",
        tmp_path / "data-2026010112000000/results.csv",
        next(tmp_path.glob("data-*")) / "notes.txt",
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for number in range(2):
        save_checkpoint(tmp_path, *pair(), number)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(list(tmp_path.glob("*/.metadata"))) == 1 and load_checkpoint(tmp_path, *pair()) == 1


@pytest.mark.parametrize("content", ['{"epoch": 3}', "", '{"format": 7}', "[]"])
def test_someone_elses_manifest_stops_the_save(tmp_path, content):
    (tmp_path / "checkpoint.json").write_text(content)
    with pytest.raises(CheckpointError, match="not ours to overwrite"):
        save_checkpoint(tmp_path, *pair())
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def save_or_load(job, folder):
    model, optimizer = pair()
    for number in range(15):
        if job < 2:
            nn.init.constant_(model.weight, 100 * job + number)
            save_checkpoint(folder, model, optimizer, 100 * job + number)
        else:
            assert [load_checkpoint(folder, model, optimizer)] == model.weight.unique().tolist()
    return True


def test_two_savers_and_a_loader_take_turns(tmp_path):
    model, optimizer = pair()
    nn.init.zeros_(model.weight)
    save_checkpoint(tmp_path, model, optimizer, 0)
    assert run_ranks(save_or_load, 3, tmp_path, backend=None) == [True] * 3
    assert load_checkpoint(tmp_path, model) in (14, 114) and len(os.listdir(tmp_path)) == 2


def die_with_the_lock(job, folder):
    if job == 0:
        with disk.lock_for_saving(folder):
            (folder / "locked").touch()
            while not (folder / "refused").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
    while not (folder / "locked").exists():
        time.sleep(0.01)
    disk._PATIENCE = 0.05
    try:
        with pytest.raises(CheckpointError, match="another process is using"):
            save_checkpoint(folder, *pair())
    finally:
        (folder / "refused").touch()
    disk._PATIENCE = 20
    save_checkpoint(folder, *pair(), "saved")
    return load_checkpoint(folder, *pair())


def test_waiting_has_a_limit_and_a_lock_dies_with_its_process(tmp_path):
    assert run_ranks(die_with_the_lock, 2, tmp_path, backend=None, dying=[0]) == [None, "saved"]
