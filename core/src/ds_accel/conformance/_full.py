"""The checks that follow conformance on real hardware: whole jobs, and each kernel's speed."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ds_accel._discovery import REFERENCE, label, registry
from ds_accel._dispatch import declared, pin
from ds_accel._foreign import describe
from ds_accel._profile import Profile
from ds_accel._selection import get_accelerator
from ds_accel.conformance import _jobs
from ds_accel.conformance._case import cases_of
from ds_accel.conformance._results import Result
from ds_accel.conformance._runner import Finding, attempt
from ds_accel.errors import FallbackWarning


@dataclass(frozen=True)
class Timing:
    op: str
    kernel: str
    work: str  # a job, or the op's conformance cases
    calls: int
    seconds: float
    reference_seconds: float


def check_jobs(plugin: str | None, simulate: bool) -> Iterator[Result | Timing]:
    """Each op is timed in the first job that calls it, or else on its cases."""
    timed: set[str] = set()
    with _simulating(plugin if simulate else None), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for command in _jobs.commands():
            try:
                yield from _check_command(command, simulate, timed)
            except Exception as error:  # a broken device, or a missing library
                yield _result((f"job {command}", "starts", "failed", describe(error)), simulate)
        for name in _jobs.loadable_ops():
            if name not in timed:
                yield from _timings(partial(_run_cases, name), "its cases", timed)


def _check_command(command: str, simulate: bool, timed: set[str]) -> Iterator[Result | Timing]:
    get_accelerator()
    with _jobs.samples(command, tiny=simulate) as jobs:
        for job in jobs:
            finding = attempt(f"job {command}", job.name, partial(_run_and_verify, job))
            yield _result(finding, simulate)
            yield from _timings(job.run, f"{command} with {job.name}", timed)


def _run_and_verify(job: _jobs.Job) -> None:
    _jobs.verify(job, job.run())


def _result(finding: Finding, simulate: bool) -> Result:
    subject, name, status, detail = finding
    owner, _ = _jobs.commands()[subject.removeprefix("job ")]
    return Result(owner, subject, name, status, "simulated" if simulate else "hardware", detail)


def _run_cases(name: str) -> None:
    device = get_accelerator().device()
    served = _jobs.served_dtypes(name, device)
    torch.default_generator.manual_seed(0)
    for case in cases_of(declared(name)).values() if served else ():
        case(device, torch.bfloat16 if torch.bfloat16 in served else served[0])


def _timings(run: Callable[[], object], work: str, timed: set[str]) -> list[Timing]:
    """Whatever fails here has failed a check already."""
    try:
        ours = Profile.warm(run)
        new = [op for op, kernel in ours.kernels.items() if kernel != REFERENCE and op not in timed]
        if not new:
            return []
        with _jobs.on_references(new):
            theirs = Profile.warm(run)
    except Exception:
        return []
    both = [op for op in new if op in theirs.kernels]
    timed.update(both)
    return [
        Timing(op, ours.kernels[op], work, ours.calls[op], ours.seconds[op], theirs.seconds[op])
        for op in both
    ]


@contextlib.contextmanager
def _simulating(plugin: str | None) -> Iterator[None]:
    offers = [offer for each in registry().active if each.name == plugin for offer in each.kernels]
    with contextlib.ExitStack() as pins:
        for offer in sorted(offers, key=lambda offer: offer.priority):
            name = label(offer.op, offer.format)
            if name in registry().contracts and offer.probe().state == "ready":
                pins.enter_context(pin(name, offer.name, simulate=True))
        yield
