"""Deciding which checks apply to a plugin, and running them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ds_accel._discovery import Plugin, registry
from ds_accel._dispatch import OPS, pin
from ds_accel._foreign import PLUGIN_FAULTS, describe, run_probe
from ds_accel._selection import device_offers, get_accelerator
from ds_accel.conformance import (
    _accelerator,
    _adam,
    _attention,
    _bare_adam,
    _bits,
    _packaging,
    _rowwise,
    _signs,
)
from ds_accel.conformance._results import Cases, ContractError, Report, Result, Status
from ds_accel.errors import ConfigurationError
from ds_accel.offers import DeviceOffer, KernelOffer, Probe, Request

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CASES: dict[str, Cases] = {
    "adam": _adam.CASES,
    "bare_adam": _bare_adam.CASES,
    "packbits": _bits.PACK_CASES,
    "unpackbits": _bits.UNPACK_CASES,
    "compress_signs": _signs.COMPRESS_CASES,
    "average_signs": _signs.AVERAGE_CASES,
    **_rowwise.CASES,
    **_attention.CASES,
}

Finding = tuple[str, str, Status, str]  # subject, check, status, detail


def check(plugin: str | None = None, *, simulate: bool = False) -> Report:
    """Check one plugin, or all.

    With `simulate`, kernels get host tensors whatever their device, for an interpreter or a fake
    driver to serve, and the results say so.
    """
    plugins = [found for found in registry().plugins if plugin in (None, found.name)]
    if plugin is not None and not plugins:
        installed = ", ".join(found.name for found in registry().plugins) or "none"
        raise ConfigurationError(f"no plugin is named {plugin!r}; installed: {installed}")
    results = []
    with torch.random.fork_rng([]):
        for found in plugins:
            for subject, name, status, detail in _check_plugin(found, simulate):
                where: Any = "simulated" if simulate and subject != "packaging" else "hardware"
                results.append(Result(found.name, subject, name, status, where, detail))
    return Report(results)


def assert_conforms(plugin: str, *, simulate: bool = False) -> Report:
    """For a vendor's test suite: raises AssertionError with every problem."""
    report = check(plugin, simulate=simulate)
    if problems := report.problems():
        raise AssertionError("\n".join(problems))
    return report


def _check_plugin(plugin: Plugin, simulate: bool) -> Iterator[Finding]:
    if plugin.status != "active":
        yield "packaging", "loads", "failed", plugin.reason
        return
    yield _attempt("packaging", "light import", partial(_packaging.light_import, plugin))
    for device in plugin.devices:
        yield _attempt("packaging", "honest probe", partial(_packaging.honest_probe, device))
        yield from _check_device(device, simulate)
    for kernel in plugin.kernels:
        for dtype in _DTYPES:
            yield from _check_kernel(kernel, dtype, simulate)


def _check_device(offer: DeviceOffer, simulate: bool) -> Iterator[Finding]:
    subject, probe = f"device {offer.name}", run_probe(offer.probe)
    if probe.state != "ready":
        yield _unusable(subject, probe)
        return

    def run(case: Callable[..., None]) -> None:
        accelerator = get_accelerator(offer.name)
        case(accelerator, torch.device("cpu") if simulate else accelerator.device())

    for name, case in _accelerator.CASES.items():
        yield _attempt(subject, name, partial(run, case))


def _check_kernel(offer: KernelOffer, dtype: torch.dtype, simulate: bool) -> Iterator[Finding]:
    subject = f"{offer.op} {offer.name} {str(dtype).removeprefix('torch.')}"
    if offer.op not in OPS:
        yield subject, "all", "failed", f"this core has no op {offer.op!r}"
        return
    try:
        device = torch.device("cpu") if simulate else _device_for(offer.device_type)
        probe = run_probe(offer.probe) if isinstance(device, torch.device) else device
        if isinstance(device, Probe) or probe.state != "ready":
            yield _unusable(subject, probe)
            return
        refusal = offer.accepts(Request(device, (dtype,) * OPS[offer.op].dtype_count))
    except PLUGIN_FAULTS as error:
        yield _unusable(subject, Probe.broken(describe(error)))
        return
    if isinstance(refusal, str):
        yield subject, "all", "declined", refusal
        return
    for name, case in _CASES[offer.op].items():
        torch.default_generator.manual_seed(0)
        with pin(offer.op, offer.name, simulate=simulate):
            finding = _attempt(subject, name, partial(case, device, dtype))
        yield finding


def _device_for(device_type: str) -> torch.device | Probe:
    """A device of this type, which may be another plugin's, or else why there is none."""
    if device_type == "cpu":
        return torch.device("cpu")
    probe = Probe.absent(f"no plugin offers a {device_type} device")
    for _, offer in device_offers():
        if offer.device_type == device_type and (probe := run_probe(offer.probe)).state == "ready":
            return get_accelerator(offer.name).device()
    return probe


def _unusable(subject: str, probe: Probe) -> Finding:
    return subject, "all", "failed" if probe.state == "broken" else "not run", probe.reason


def _attempt(subject: str, name: str, case: Callable[[], None]) -> Finding:
    try:
        case()
    except ContractError as error:
        return subject, name, "failed", str(error)
    except PLUGIN_FAULTS as error:
        return subject, name, "failed", describe(error)
    return subject, name, "passed", ""
