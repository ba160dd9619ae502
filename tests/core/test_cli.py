import json

import pytest

from ds_accel._cli import main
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
