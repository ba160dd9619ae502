import json

import pytest

from ds_accel import DsAccelError
from ds_accel._cli import main
from ds_cpu._library import best_variant
from ds_train._cli import loop
from ds_train._cli.text import read_text
from support.processes import run_cli

SMALL = ["train", "--device", "cpu", "--width", "32", "--layers", "1", "--context", "16"]


def test_the_held_out_loss_falls_on_the_native_kernel(capsys):
    assert main([*SMALL, "--steps", "100", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    losses = list(report["held_out_loss"].values())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 3
    assert report["kernel"] == f"cpu-{best_variant()}"
    assert {"forward", "backward", "optimizer"} <= set(report["seconds"])


def test_lean_adamw_trains_and_adamw_resumes_from_it(tmp_path, capsys):
    shared = [*SMALL, "--dtype", "bf16", "--stage", "2", "--save", str(tmp_path), "--json"]
    assert main([*shared, "--steps", "50", "--optimizer", "lean-adamw", "--offload"]) == 0
    assert "lean" in json.loads(capsys.readouterr().out)["setup"]
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format"] == 2
    assert main([*shared, "--steps", "100", "--resume", str(tmp_path)]) == 0
    losses = list(json.loads(capsys.readouterr().out)["held_out_loss"].values())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 3.1


def test_the_users_own_text(tmp_path, capsys):
    (tmp_path / "own.txt").write_text("abcdefg" * 100)
    assert main([*SMALL, "--steps", "100", "--lr", "0.02", "--data", f"{tmp_path}/own.txt"]) == 0
    output = capsys.readouterr()
    assert "step   100  held-out loss 0.0" in output.out
    assert "tokens per second" in output.out and "100/100" in output.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("café\nbar\n", encoding, newline=newline)
    assert read_text(tmp_path / "text") == "café\nbar\n".encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "has 0 bytes"), (b"tiny", "needs 170"), (b"PK\0", "not text")],
)
def test_bad_data_gets_one_sentence(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    assert main([*SMALL, "--data", f"{tmp_path}/data"]) == 1
    assert message in capsys.readouterr().err


def test_a_folder_is_not_text(tmp_path):
    with pytest.raises(DsAccelError, match="directory"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "--steps 0",
        "--lr nan",
        "--lr -1",
        "--heads 5",
        "--batch-size 2 --accumulate 3",
        "--plot a.txt",
        "--seed x",
    ],
)
def test_bad_arguments_are_named(capsys, arguments):
    with pytest.raises(SystemExit):
        main([*SMALL, *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_save_then_resume_on_other_ranks_with_a_plot(tmp_path, capsys, monkeypatch):
    job = [*SMALL, "--steps", "20", "--eval-every", "10", "--batch-size", "7", "--json"]
    assert main(job) == 0
    straight = json.loads(capsys.readouterr().out)["held_out_loss"]

    def interrupt(run, step, real=loop._Run._step):
        if step == 13:
            raise KeyboardInterrupt
        real(run, step)

    monkeypatch.setattr(loop._Run, "_step", interrupt)
    saving = ["--save", str(tmp_path / "run"), "--save-every", "10"]
    assert main([*job, *saving]) == 130
    with pytest.raises(SystemExit):
        main([*job, *saving])
    assert main([*job, "--resume", saving[1], "--seed", "1"]) == 1
    assert "made with --seed 0" in capsys.readouterr().err

    changes = ["--ranks", "2", "--stage", "3", "--offload", "--accumulate", "2"]
    done = run_cli(*job, *saving, *changes, "--resume", saving[1], "--plot", tmp_path / "loss.png")
    assert json.loads(done.stdout)["held_out_loss"] == pytest.approx(straight, abs=1e-4)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("rate", "message"), [("1e30", "the loss is nan"), ("30", "has risen")])
def test_a_diverged_run_leaves_the_last_good_checkpoint(tmp_path, capsys, rate, message):
    job = [*SMALL, "--batch-size", "4", "--save", str(tmp_path), "--save-every", "5", "--json"]
    assert main([*job, "--steps", "20"]) == 0
    good = (tmp_path / "checkpoint.json").read_text()
    assert main([*job, "--steps", "31", "--resume", str(tmp_path), "--lr", rate]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "checkpoint.json").read_text() == good
