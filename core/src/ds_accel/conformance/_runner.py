"""Deciding which checks apply to a plugin, and running them."""

from __future__ import annotations

import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ds_accel._discovery import REFERENCE, Plugin, label, registry
from ds_accel._dispatch import declared, pin
from ds_accel._foreign import PLUGIN_FAULTS, describe, run_probe
from ds_accel._selection import device_offers, get_accelerator
from ds_accel.conformance import _accelerator, _packaging, _wrappers
from ds_accel.conformance._case import cases_of
from ds_accel.conformance._results import NO_SUCH_OP, ContractError, Report, Result, Status
from ds_accel.contracts import Op
from ds_accel.errors import ConfigurationError, FallbackWarning
from ds_accel.offers import DeviceOffer, KernelOffer, OpOffer, Probe, Request

_HOST = torch.device("cpu")

Finding = tuple[str, str, Status, str]  # subject, check, status, detail


def check(plugin: str | None = None, *, simulate: bool = False) -> Report:
    """Check one plugin, or all.

    With `simulate`, kernels get host tensors whatever their device, for an interpreter or a fake
    driver to serve, and the results say so.
    """
    results = []
    with torch.random.fork_rng([]):
        for found in plugins_named(plugin):
            for subject, name, status, detail in _check_plugin(found, simulate):
                where: Any = "simulated" if simulate and subject != "packaging" else "hardware"
                results.append(Result(found.name, subject, name, status, where, detail))
    return Report(results)


def plugins_named(name: str | None) -> list[Plugin]:
    plugins = [found for found in registry().plugins if name in (None, found.name)]
    if name is not None and not plugins:
        installed = ", ".join(found.name for found in registry().plugins) or "none"
        raise ConfigurationError(f"no plugin is named {name!r}; installed: {installed}")
    return plugins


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
    yield attempt("packaging", "light import", partial(_packaging.light_import, plugin))
    for device in plugin.devices:
        yield attempt("packaging", "honest probe", partial(_packaging.honest_probe, device))
        yield from _check_device(device, simulate)
    yield from _check_wrappers(plugin, simulate)
    for contract in plugin.contracts:
        yield from _check_contract(contract)
    for kernel in plugin.kernels:
        yield from _check_kernel(kernel, simulate)


def _check_device(offer: DeviceOffer, simulate: bool) -> Iterator[Finding]:
    subject, probe = f"device {offer.name}", run_probe(offer.probe)
    if probe.state != "ready":
        yield _unusable(subject, probe)
        return
    for name in _accelerator.CASES:
        yield attempt(subject, name, partial(_run_on_device, name, offer, [], simulate))
    if offer.device_type != "cpu" and not simulate:
        yield attempt(subject, "collectives", partial(_packaging.collectives, offer))
        if attempt("", "", lambda: get_accelerator(offer.name).device())[2] == "passed":
            yield from _check_references(offer)


def _check_references(offer: DeviceOffer) -> Iterator[Finding]:
    """Where no kernel is offered, the op's reference is what programs get on this device."""
    kernels = [kernel for plugin in registry().active for kernel in plugin.kernels]
    served = {label(k.op, k.format) for k in kernels if k.device_type == offer.device_type}
    for key in sorted(registry().contracts.keys() - served):
        if attempt("", "", partial(_load_with_cases, key))[2] == "failed":
            continue  # its own plugin's check says so
        op = declared(key)
        for name, case in cases_of(op).items():
            dtype, device = op.checked[0], get_accelerator(offer.name).device()
            ours = partial(_run_case, op, REFERENCE, False, partial(case, device, dtype))
            theirs = partial(_run_case, op, REFERENCE, False, partial(case, _HOST, dtype))
            with warnings.catch_warnings():  # one reference may call another op
                warnings.simplefilter("ignore", FallbackWarning)
                finding = attempt(f"references on {offer.name}", f"{key}: {name}", ours)
            yield _unless_at_fault(finding, theirs, "the op's own reference")


def _run_on_device(check: str, offer: DeviceOffer, wrappers: list[str], simulate: bool) -> None:
    accelerator = _wrappers.wrapped_only_by(get_accelerator(offer.name), wrappers)
    _accelerator.CASES[check](accelerator, _HOST if simulate else accelerator.device())
    if wrappers and check == "throttle":
        _wrappers.passes_waits_on(accelerator, *wrappers)


def _check_wrappers(plugin: Plugin, simulate: bool) -> Iterator[Finding]:
    checks = [
        name for hook, name in _wrappers.CHECKS.items() if registry().wraps(plugin.name, hook)
    ]
    for owner, offer in device_offers() if checks else ():
        for name in checks if run_probe(offer.probe).state == "ready" else ():
            subject, run = f"wrapper on {offer.name}", partial(_run_on_device, name, offer)
            finding = attempt(subject, name, partial(run, [plugin.name], simulate))
            yield _unless_at_fault(finding, partial(run, [], simulate), f"plugin {owner!r} alone")


def _check_contract(offer: OpOffer) -> Iterator[Finding]:
    subject = f"op {(key := label(offer.name, offer.format))}"
    yield (finding := attempt(subject, "loads", partial(_load_with_cases, key)))
    if finding[2] == "passed":
        op = declared(key)
        for dtype in op.checked:
            for name, case in cases_of(op).items():
                run = partial(_run_case, op, REFERENCE, False, partial(case, _HOST, dtype))
                yield attempt(_subject(op, REFERENCE, dtype), name, run)


def _load_with_cases(name: str) -> Op:
    if not cases_of(op := declared(name)):
        raise ContractError("it has no cases, so no kernel for it could be checked")
    return op


def _check_kernel(offer: KernelOffer, simulate: bool) -> Iterator[Finding]:
    name = label(offer.op, offer.format)
    try:
        op = _load_with_cases(name)
    except PLUGIN_FAULTS as error:  # that is the fault of the op's own plugin, if it has one
        cause = describe(error) if name in registry().contracts else NO_SUCH_OP
        yield f"{name} {offer.name}", "all", "not run", cause
        return
    for dtype in op.checked:
        yield from _check_dtype(op, offer, dtype, simulate)


def _check_dtype(
    op: Op, offer: KernelOffer, dtype: torch.dtype, simulate: bool
) -> Iterator[Finding]:
    subject = _subject(op, offer.name, dtype)
    try:
        device = _HOST if simulate else _device_for(offer.device_type)
        probe = run_probe(offer.probe) if isinstance(device, torch.device) else device
        if isinstance(device, Probe) or probe.state != "ready":
            yield _unusable(subject, probe)
            return
        refusal = offer.accepts(Request(device, op.selector.dtypes_with(dtype), op.format))
    except PLUGIN_FAULTS as error:
        yield _unusable(subject, Probe.broken(describe(error)))
        return
    if isinstance(refusal, str):
        yield subject, "all", "declined", refusal
        return
    for name, case in cases_of(op).items():
        ours = partial(_run_case, op, offer.name, simulate, partial(case, device, dtype))
        theirs = partial(_run_case, op, REFERENCE, False, partial(case, _HOST, dtype))
        yield _unless_at_fault(attempt(subject, name, ours), theirs, "the op's own reference")


def _subject(op: Op, kernel: str, dtype: torch.dtype) -> str:
    return f"{op.selector.label} {kernel} {str(dtype).removeprefix('torch.')}"


def _run_case(op: Op, kernel: str, simulate: bool, case: Callable[[], None]) -> None:
    torch.default_generator.manual_seed(0)
    with pin(op.selector.label, kernel, simulate=simulate):
        case()


def _unless_at_fault(finding: Finding, baseline: Callable[[], None], what: str) -> Finding:
    """A failure is not this plugin's if the check also fails without it."""
    subject, name, status, _ = finding
    if status == "failed" and (theirs := attempt(subject, name, baseline))[2] == "failed":
        return subject, name, "not run", f"{what} fails this check: {theirs[3]}"
    return finding


def _device_for(device_type: str) -> torch.device | Probe:
    """A device of this type, which may be another plugin's, or else why there is none."""
    if device_type == "cpu":
        return _HOST
    probe = Probe.absent(f"no plugin offers a {device_type} device")
    for _, offer in device_offers():
        if offer.device_type == device_type and (probe := run_probe(offer.probe)).state == "ready":
            return get_accelerator(offer.name).device()
    return probe


def _unusable(subject: str, probe: Probe) -> Finding:
    return subject, "all", "failed" if probe.state == "broken" else "not run", probe.reason


def attempt(subject: str, name: str, case: Callable[[], object]) -> Finding:
    try:
        case()
    except ContractError as error:
        return subject, name, "failed", str(error)
    except PLUGIN_FAULTS as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{os.path.basename(last.filename)}:{last.lineno}"
        return subject, name, "failed", f"{describe(error)} ({place})"
    return subject, name, "passed", ""
