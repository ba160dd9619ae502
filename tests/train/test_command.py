import json

import pytest

from ds_accel import DsAccelError
from ds_accel._cli import main
from ds_cpu._library import best_variant
from ds_train._cli.text import read_text

SMALL = ["train", "--device", "cpu", "--width", "32", "--layers", "1", "--context", "16"]


def test_the_held_out_loss_falls_on_the_native_kernel(capsys):
    assert main([*SMALL, "--steps", "100", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    losses = list(report["held_out_loss"].values())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 3
    assert report["kernel"] == f"cpu-{best_variant()}"
    assert {"forward", "backward", "optimizer"} <= set(report["seconds"])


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


@pytest.mark.parametrize("arguments", ["--steps 0", "--lr nan", "--lr -1", "--heads 5", "--seed x"])
def test_bad_arguments_are_named(capsys, arguments):
    with pytest.raises(SystemExit):
        main([*SMALL, *arguments.split()])
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]
