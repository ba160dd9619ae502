"""Unchanged programs, started as their users start them."""

import json
import os
from pathlib import Path

import pytest

from support import acme
from support.processes import require_programs, run
from support.ranks import run_program
from support.under_deepspeed import BIN, PROGRAMS, SWITCHED_ON, free_port


def on_two_ranks(program, *arguments, **env):
    port = free_port()
    try:
        return run_program(2, PROGRAMS / program, *arguments, MASTER_PORT=port, **env)
    finally:
        for leftover in Path("/dev/shm").glob(f"deepspeed_*_{port}_*"):  # stock DeepSpeed's
            leftover.unlink()


def report_in(folder, ours=True):
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first.get("2") == second.get("2")
    assert all(("ds_deepspeed" in kernel) == ours for kernel in first["kernels"])
    assert first["backend"] == ("ds_shm" if ours else "gloo")
    return first


def test_the_deepspeed_launcher(tmp_path):
    launch = [BIN / "deepspeed", "--num_accelerators=2", f"--master_port={free_port()}"]
    run([*launch, PROGRAMS / "train.py", tmp_path], **SWITCHED_ON)
    assert len(report_in(tmp_path)["2"]["later"]) == 161


def test_an_outside_vendors_plugin(tmp_path):
    env = {**SWITCHED_ON, **acme.ENVIRONMENT, "PYTHONPATH": acme.install(tmp_path)}
    done = on_two_ranks("train.py", tmp_path, **env)
    assert done.stderr.count("ds-accel: ") == done.stderr.count("runs on the acme plugin") == 1
    report = json.loads((tmp_path / "0.json").read_text())
    assert "ds_deepspeed" in report["kernels"][0] and report["backend"] == "acme"


def test_the_hugging_face_trainer(tmp_path):
    on_two_ranks("trainer.py", tmp_path, **SWITCHED_ON)
    losses = report_in(tmp_path)["losses"]
    assert losses[-1] < losses[0] / 2


def test_ds_report():
    done = run([BIN / "ds_report"], **SWITCHED_ON)
    assert "runs on the cpu plugin (ds_shm collectives" in done.stderr
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert all("OKAY" in rows[op] for op in ("fused_adam", "cpu_adam", "deepspeed_shm_comm"))
    assert "cpu_lion" in rows


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("stages", "flags"),
    [
        (["2", "3"], ["--uncompiled"]),
        pytest.param(["0", "1", "2", "3", "2offload", "3offload"], [], marks=pytest.mark.soak),
    ],
)
def test_checkpoints_move_both_ways_with_stock_deepspeed(tmp_path, stages, flags):
    """Stock DeepSpeed takes minutes to build its kernels, so only the soak has those too."""
    if not flags:
        require_programs("g++")
    on_two_ranks("train.py", tmp_path / "ours", "--stages", *stages, **SWITCHED_ON)
    stock = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "LOCAL_SIZE": "2"}
    resume = ["--resume", tmp_path / "ours", "--stages", *stages]
    on_two_ranks("train.py", tmp_path / "stock", *flags, *resume, **stock)
    resume = ["--resume", tmp_path / "stock", "--stages", *stages]
    on_two_ranks("train.py", tmp_path / "back", *resume, **SWITCHED_ON)

    ours, back = report_in(tmp_path / "ours"), report_in(tmp_path / "back")
    stock = report_in(tmp_path / "stock", ours=False)
    for stage in stages:
        assert stock[stage]["saved"] == pytest.approx(ours[stage]["later"], abs=1e-5)
        assert back[stage]["saved"] == pytest.approx(stock[stage]["later"], abs=1e-5)
