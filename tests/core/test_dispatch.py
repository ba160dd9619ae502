import pytest
import torch

from ds_accel import ConfigurationError, FallbackWarning, KernelError, PluginWarning, ops
from ds_accel.optim import FusedAdam
from ds_cpu._library import best_variant
from support.adam import Twins, make_params, set_grads, snapshot

NATIVE = f"cpu-{best_variant()}"


def install_kernel(site, fields):
    site.install(
        "extra",
        f"""
        calls = []
        def counting():
            from ds_accel.ops import AdamKernel
            class Counting(AdamKernel):
                def update(self, *arguments):
                    calls.append(1)
                    super().update(*arguments)
            return Counting
        @hookimpl
        def ds_ops():
            fields = dict(op="adam", name="extra", device_type="cpu", priority=99, load=counting)
            return [KernelOffer(**fields | dict({fields}))]
        """,
    )


def test_a_package_can_outrank_the_owner_for_the_dtypes_that_it_accepts(site):
    install_kernel(site, "accepts=lambda r: None if r.dtypes[0].itemsize == 4 else 'fp32 only'")
    Twins(make_params([(5,)]) + make_params([(5,)], torch.bfloat16)).run(3)
    assert __import__("test_extra").calls == [1] * 3
    assert ops.selected_kernel("adam", "cpu", torch.bfloat16) == NATIVE


@pytest.mark.parametrize(
    "fields", ["load='nowhere:nothing'", "probe=lambda: 1 / 0", "accepts=lambda request: False"]
)
def test_a_broken_kernel_is_skipped_with_a_warning(site, fields):
    install_kernel(site, fields)
    with pytest.warns(PluginWarning, match="'extra' is broken"):
        assert ops.selected_kernel("adam", "cpu", torch.float32) == NATIVE


def test_a_kernel_that_has_started_is_never_retried_on_another(site):
    install_kernel(site, "load=lambda: type('K', (counting(),), {'update': lambda *a: 1 / 0})")
    params = make_params([(3,)])
    set_grads(params)
    optimizer = FusedAdam(params)
    before, _ = snapshot(optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert torch.equal(params[0], before[0])


def test_falling_back_warns_once_with_the_reason(site):
    with pytest.warns(FallbackWarning, match="no torch.float64 code") as caught:
        Twins(make_params(dtype=torch.float64)).run()
        Twins(make_params(dtype=torch.float64)).run()
    assert len(caught) == 1


def test_a_pinned_kernel_serves_or_raises():
    with ops.pin("adam", NATIVE), pytest.raises(KernelError, match="float64"):
        Twins(make_params(dtype=torch.float64)).run()
    with pytest.raises(ConfigurationError, match=f"installed: .*{NATIVE}"), ops.pin("adam", "x"):
        pass


def test_a_pin_reaches_an_optimizer_that_is_already_running(site):
    install_kernel(site, "priority=1")
    twins = Twins(make_params([(5,)]))
    twins.run(1)
    with ops.pin("adam", "extra"):
        twins.run(2)
    twins.run(1)
    assert __import__("test_extra").calls == [1, 1]


def test_the_environment_pins_too(site, monkeypatch):
    for wrong in ("adam", "adamm=reference", "adam=fast"):
        monkeypatch.setenv("DS_ACCEL_KERNELS", wrong)
        with pytest.raises(ConfigurationError):
            ops.selected_kernel("adam", "cpu", torch.float32)
    monkeypatch.setenv("DS_ACCEL_KERNELS", "adam=reference")
    assert ops.selected_kernel("adam", "cpu", torch.float32) == "reference"
