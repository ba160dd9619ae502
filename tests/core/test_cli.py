import errno
import json
import os
import subprocess
import sys

import pytest
import torch

from ds_accel import DsAccelError
from ds_accel._cli import failures, main
from ds_cpu._library import best_variant


@pytest.fixture
def hostile(site):
    site.install(
        "dead", "print('noise'); __import__('os').write(1, b'noise'); raise SystemExit('no driver')"
    )
    site.device("noisy", "__import__('os').write(1, b'noise') / 0")
    site.install(
        "odd",
        """
        @hookimpl
        def ds_ops():
            return [KernelOffer(op="adam", name="lost", device_type="cpu", load="a:b", priority=99),
                    KernelOffer(op="adam", name="far", device_type="warp", load="a:b"),
                    KernelOffer(op="sgd", name="early", device_type="cpu", load="a:b")]
        @hookimpl
        def ds_commands():
            return [Command(name="boom", help="100% broken", load="a:b"),
                    Command(name="count", help="counts", load=lambda: len)]
        """,
    )
    return site


def test_plugins_shows_why_one_is_excluded(hostile):
    rows = {
        row["name"]: row for row in json.loads(hostile.cli("plugins", "--json").stdout)["plugins"]
    }
    assert "no driver" in rows["dead"]["reason"]
    assert rows["cpu"]["status"] == "active"


def test_devices_survives_a_probe_that_prints_and_crashes(hostile):
    report = json.loads(hostile.cli("devices", "--json").stdout)
    states = {row["name"]: row["state"] for row in report["devices"]}
    assert (states["noisy"], states["cpu"], report["selected"]) == ("broken", "ready", None)


def test_ops_shows_the_winner_and_why_each_other_lost(hostile):
    report = json.loads(hostile.cli("ops", "--json").stdout)
    row = next(r for r in report["ops"] if (r["op"], r["device"]) == ("adam", "cpu"))
    outcomes = {kernel["kernel"]: kernel["outcome"] for kernel in row["kernels"]}
    assert row["selected"] == f"cpu-{best_variant()}"
    assert (outcomes["lost"], outcomes["reference"]) == ("broken", "outranked")
    assert all(kernel["reason"] for row in report["ops"] for kernel in row["kernels"])
    assert any("'sgd'" in note for note in report["notes"])


@pytest.mark.parametrize("command", ["plugins", "devices", "ops"])
def test_tables_have_a_heading_and_name_the_excluded(hostile, command, capsys, monkeypatch):
    monkeypatch.setenv("DS_CPU_ISA", "mmx")
    assert main([command]) == 0
    output = capsys.readouterr().out
    assert output.splitlines()[0].isupper()
    assert "no driver" in output


def test_plugins_add_commands(hostile, capsys):
    assert main(["count", "--any", "thing"]) == 2
    assert main(["boom"]) == 1
    assert "failed to load" in capsys.readouterr().err
    assert main([]) == 2
    assert "100% broken" in capsys.readouterr().out


def raising(error, cause=None):
    def command(arguments):
        raise error from cause

    return command


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (lambda _: bytearray(2**60), "out of memory"),
        (lambda _: torch.empty(2**48), "out of memory: could not allocate 1,024.0 TiB"),
        (raising(OSError(errno.ENOMEM, "no")), "out of memory"),
        (
            raising(torch.OutOfMemoryError("Tried to allocate 2.50 GiB. GPU 0 has 1.00 GiB")),
            "out of memory: could not allocate 2.50 GiB",
        ),
        (raising(DsAccelError("cannot load"), MemoryError()), "cannot load (out of memory)"),
    ],
)
def test_lack_of_memory_is_one_line(command, message, monkeypatch, capsys):
    monkeypatch.setattr("ds_accel._cli.plugins.main", command)
    assert main(["plugins"]) == 1
    assert capsys.readouterr().err == f"ds-accel plugins: {message}\n"


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("shapes differ"),
        OSError(errno.EIO, "bad disk"),
        torch.distributed.DistBackendError("ds_shm: timed out after 5 s waiting for rank 1"),
    ],
)
def test_other_errors_keep_their_traceback(error, monkeypatch, tmp_path):
    monkeypatch.setenv(failures.JOURNAL_VARIABLE, str(tmp_path / "gone"))
    monkeypatch.setattr("ds_accel._cli.plugins.main", raising(error))
    with pytest.raises(type(error)):
        main(["plugins"])


def test_a_deserted_rank_speaks_if_the_launcher_does_not_end_it(monkeypatch, capsys, tmp_path):
    error = torch.distributed.DistBackendError("ds_shm: rank 1 died or exited")
    monkeypatch.setenv(failures.JOURNAL_VARIABLE, str(tmp_path / "gone"))
    monkeypatch.setattr(failures, "_GRACE_SECONDS", 0)
    monkeypatch.setattr("ds_accel._cli.plugins.main", raising(error))
    assert main(["plugins"]) == 1
    assert capsys.readouterr().err == f"ds-accel plugins: another rank left early: {error}\n"


def test_buffered_output_to_a_closed_pipe_gives_141():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "ds_accel", "plugins"],
        env={**os.environ, "PYTHONUNBUFFERED": ""},
        stdout=writer,
        stderr=subprocess.PIPE,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ops_is_brief_unless_asked_but_never_hides_a_broken_kernel(hostile, capsys):
    assert main(["ops"]) == 0
    brief = capsys.readouterr().out
    assert "lost is broken" in brief and "outranked" not in brief and "warp" not in brief
    assert main(["ops", "--all"]) == 0
    full = capsys.readouterr().out
    assert "outranked" in full and "warp" in full
