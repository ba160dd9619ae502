import json
import time
from itertools import product

import pytest
import torch

from ds_accel import ConfigurationError, conformance
from ds_accel._cli import main
from ds_accel.conformance import _accelerator
from ds_accel.conformance._results import ContractError
from ds_cpu._library import probe_variant, runnable_variants
from ds_cpu_plugin import DOT_VARIANTS
from support.plugins import built_in_ops
from support.processes import ROOT
from support.quantized import PRODUCTS
from support.simulated import simulated_accelerator


def install_fixture(site, name):
    site.install(name, (ROOT / f"tests/fixtures/{name}.py").read_text())


def test_the_cpu_plugin_conforms_on_hardware(capsys):
    assert main(["check", "--plugin", "cpu", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    passed = {result["subject"] for result in results if result["status"] == "passed"}
    with_dots = [variant for variant in DOT_VARIANTS if probe_variant(variant).state == "ready"]
    kernels = [*product(built_in_ops(), runnable_variants()), *product(PRODUCTS, with_dots)]
    assert passed >= {f"{op} cpu-{variant} bfloat16" for op, variant in kernels}
    assert {result["where"] for result in results} == {"hardware"}


def test_each_deliberate_fault_is_caught_by_the_check_meant_for_it(site):
    install_fixture(site, "wrong_kernels")
    results = conformance.check("wrong_kernels").results
    failed = {(r.subject, r.check): r.detail for r in results if r.status == "failed"}

    def checks_failed(subject):
        return {check for failing, check in failed if failing == subject}

    assert "eps" in checks_failed("adam misplaced_eps float32")
    assert checks_failed("adam dropped_l2 float32") == {"L2 decay", "maximize"}
    assert checks_failed("adam lost_strided_update float32") == {"strided", "training steps"}
    assert failed["adam overrun float32", "several tensors"] == "it wrote outside a tensor"
    assert "small updates" in checks_failed("adam truncated_bf16 bfloat16")
    assert checks_failed("adam truncated_bf16 float32") == set()
    assert failed["packbits negative_zero float32", "special values"] == "wrong bit for -0.0"
    assert checks_failed("device careless") == {"timers", "random numbers"}
    assert "says ready" in failed["packaging", "honest probe"]


def test_a_heavy_import_and_an_excluded_plugin_fail(site):
    site.install("heavy", "import torch")
    site.install("dead", "1 / 0")
    with pytest.raises(AssertionError, match="imports torch"):
        conformance.assert_conforms("heavy")
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        conformance.assert_conforms("dead")
    with pytest.raises(ConfigurationError, match="installed: cpu"):
        conformance.check("cup")


def test_running_nothing_is_a_failure(site, capsys):
    site.device("card", "Probe.absent('no card')")
    assert main(["check", "--plugin", "card"]) == 1
    output = capsys.readouterr().out
    assert "not run" in output and "FAILED nothing was run: no card" in output


def test_a_throttle_that_does_not_throttle_is_caught():
    with simulated_accelerator() as device:
        _accelerator.CASES["throttle"](device, torch.device("cpu"))
        device.module.launch(lambda: time.sleep(1))
        device.throttle = lambda limit, real=device.throttle: real(100)
        with pytest.raises(ContractError, match="in flight"):
            _accelerator.CASES["throttle"](device, torch.device("cpu"))


def test_the_frozen_v1_plugin_still_loads_and_conforms(site):
    install_fixture(site, "frozen_v1_plugin")
    results = conformance.assert_conforms("frozen_v1_plugin").results
    assert {(r.status, r.detail) for r in results} == {("passed", ""), ("declined", "no fp16")}
    assert main(["frozen", "a", "b", "c"]) == 3


WRAPPER = """
    class Wrapped:
        def __init__(self, inner):
            self.inner = inner
        def __getattr__(self, name):
            return getattr(self.inner, name)
        {}
    @hookimpl(wrapper=True)
    def {}():
        return Wrapped((yield))
"""


def failures(plugin):
    return {(r.subject, r.check) for r in conformance.check(plugin).results if r.status == "failed"}


@pytest.mark.parametrize(
    ("hook", "fault", "check"),
    [
        (
            "ds_timer",
            "def seconds(self, *marks): return 1000 * self.inner.seconds(*marks)",
            "timers",
        ),
        ("ds_backpressure", "def wait(self, mark): pass", "throttle"),
    ],
)
def test_a_faulty_wrapper_is_blamed_and_nobody_else_is(site, unpackaged, hook, fault, check):
    site.device("card")
    site.install("bad", WRAPPER.format(fault, hook))
    site.install("good", WRAPPER.format("", hook))
    assert failures("bad") == {("wrapper on card", check), ("wrapper on cpu", check)}
    conformance.assert_conforms("card"), conformance.assert_conforms("good")


def test_a_wrapper_is_not_blamed_for_the_device_beneath_it(site, unpackaged):
    install_fixture(site, "wrong_kernels")
    site.install("good", WRAPPER.format("", "ds_timer"))
    results = {result.subject: result for result in conformance.assert_conforms("good").results}
    assert results["wrapper on careless"].status == "not run"
    assert "plugin 'wrong_kernels' alone fails" in results["wrapper on careless"].detail
