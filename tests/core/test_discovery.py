import sys

import pytest
import torch

import ds_accel
from ds_accel import DeviceError, PluginWarning, _selection
from ds_accel._discovery import registry
from support.processes import run_python

FAULTS = {
    "raise ImportError('libvendor.so is missing')": "libvendor.so is missing",
    "raise SystemExit(3)": "SystemExit",
    "raise BaseException('panic')": "panic",
    "def broken(:": "SyntaxError",
    "@hookimpl\ndef ds_devices(): 1 / 0": "ds_devices() failed: ZeroDivisionError",
    "@hookimpl\ndef ds_ops(): return ['adam']": "not a KernelOffer",
    "@hookimpl\ndef ds_devises(): pass": "ds_devises",
    "@hookimpl\ndef ds_timer(clock): pass": "clock",
    "@hookimpl\ndef ds_commands(): return [Command(name='ops', help='x', load='a:b')]": "the core",
    "@hookimpl\ndef ds_devices(): return [DeviceOffer(name='x', device_type='cpu', "
    "probe=Probe.ready, priority='high')]": "priority cannot be 'high'",
}


def plugin(package):
    return next(found for found in registry().plugins if found.distribution == package)


@pytest.mark.parametrize(("source", "reason"), FAULTS.items())
def test_a_faulty_plugin_is_excluded_and_harms_no_other(site, source, reason):
    site.install("bad", source)
    site.device("good")
    assert plugin("test-bad").status == "excluded"
    assert reason in plugin("test-bad").reason
    with pytest.warns(PluginWarning, match="'bad' is excluded"):
        assert ds_accel.get_accelerator().name == "good"


def test_malformed_entry_points_are_reported(site):
    site.device("typo")
    next(site.path.glob("*/entry_points.txt")).write_text("[ds_accel.plugins.v1]\ntypo test_typo\n")
    assert "malformed" in plugin("test-typo").reason


def test_another_major_is_listed_and_never_imported(site):
    site.device("future", major=2)
    assert plugin("test-future").status == "incompatible"
    assert "v2" in plugin("test-future").reason
    assert "test_future" not in sys.modules


@pytest.mark.parametrize(("name", "device"), [("cpu", "other"), ("aaa", "cpu")])
def test_a_repeated_name_excludes_the_newcomer(site, name, device):
    site.device(name, device=device, package="aaa-rogue")
    assert "name 'cpu' of ds-accel-cpu" in plugin("aaa-rogue").reason
    assert type(ds_accel.get_accelerator("cpu")).__name__ == "CpuAccelerator"


@pytest.mark.parametrize("order", [1, -1])
def test_the_highest_ready_priority_wins_in_any_install_order(site, order):
    offers = [("a", "Probe.ready()", 500), ("m", "Probe.ready()", 600)]
    for offer in [*offers, ("z", "Probe.absent('no card')", 700)][::order]:
        site.device(*offer)
    assert ds_accel.get_accelerator().name == "m"
    assert ds_accel.get_accelerator() is ds_accel.get_accelerator("m")


@pytest.mark.parametrize("probe", ["Probe.broken('old driver')", "1 / 0", "True"])
def test_broken_hardware_never_turns_into_cpu(site, probe):
    site.device("card", probe)
    with pytest.raises(DeviceError, match="'card' is broken"):
        ds_accel.get_accelerator()
    assert ds_accel.get_accelerator("cpu").name == "cpu"


def test_a_named_device_works_or_raises(site, monkeypatch):
    site.device("card", "Probe.absent('no card in the slot')")
    with pytest.raises(DeviceError, match=r"'cpy'; installed: card, cpu"):
        ds_accel.get_accelerator("cpy")
    monkeypatch.setenv("DS_ACCEL_DEVICE", "card")
    with pytest.raises(DeviceError, match="no card in the slot"):
        ds_accel.get_accelerator()
    assert ds_accel.get_accelerator("cpu").name == "cpu"


def test_an_unclaimed_device_gets_one_warning(site, monkeypatch):
    site.device("card")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mtia"))
    monkeypatch.setattr(torch.mtia, "device_count", lambda: 1)
    with pytest.warns(PluginWarning, match="install ds-accel-mtia") as caught:
        ds_accel.get_accelerator()
        ds_accel.get_accelerator()
    assert len(caught) == 1
    monkeypatch.setattr(torch.mtia, "device_count", lambda: 0)
    assert _selection.unclaimed_device_notice() is None


def test_importing_and_listing_plugins_need_no_torch():
    done = run_python("""
        import sys, ds_accel
        from ds_accel._cli import main
        main(["plugins"])
        print("torch" in sys.modules)
    """)
    assert "ds-accel-cpu" in done.stdout
    assert done.stdout.endswith("False\n")
