"""`ds-accel ops --for`: the ops that a job calls, and where its time goes."""

from __future__ import annotations

from typing import Any

from ds_accel._discovery import REFERENCE
from ds_accel._dispatch import declared
from ds_accel._profile import Profile
from ds_accel._selection import get_accelerator
from ds_accel.commands import fit_threads, table
from ds_accel.conformance import _jobs

_STATES = {
    "falls back": "these run on the slow reference",
    "unfused": "without these kernels the job keeps the model's own code; the share is that of "
    "the reference, in a run that calls it",
}


def gather(command: str, model: str | None) -> dict[str, Any]:
    fit_threads()
    accelerator = get_accelerator()
    device = accelerator.device()
    with _jobs.samples(command, model) as jobs:
        job = next(iter(jobs))
        real = Profile.warm(job.run)
        rows = [_row(op, real, _state(op, real.kernels[op])) for op in real.kernels]
        # A job may never call an op that has no kernel, and those are the ones to write.
        uncalled = (op for op in _jobs.loadable_ops() if op not in real.kernels)
        missing = [op for op in uncalled if not _jobs.served_dtypes(op, device)]
        if missing:
            with _jobs.on_references(missing):
                forced = Profile.warm(job.run)
            rows += [_row(op, forced, "unfused") for op in missing if op in forced.kernels]
    return {
        "job": f"{command} with {job.name}",
        "device": accelerator.name,
        "seconds": real.total,
        "ops": sorted(rows, key=lambda row: -row["share"]),
        "outside_ops": 1 - sum(real.seconds.values()) / real.total if real.total else 1.0,
    }


def _state(op: str, kernel: str) -> str:
    if kernel != REFERENCE:
        return "kernel"
    return "torch" if declared(op).tuned_reference else "falls back"


def _row(op: str, profile: Profile, state: str) -> dict[str, Any]:
    share = profile.seconds[op] / profile.total
    kernel = None if state == "unfused" else profile.kernels[op]
    return {"op": op, "kernel": kernel, "state": state, "calls": profile.calls[op], "share": share}


def render(report: dict[str, Any]) -> str:
    if not report["ops"]:
        return f"{report['job']}, on {report['device']}: it calls no ops."
    rows = [
        {**row, "kernel": row["kernel"] or "none", "share": f"{row['share']:.1%}"}
        for row in report["ops"]
    ]
    lines = [
        f"{report['job']}, on {report['device']}: {report['seconds']:.2f} s",
        table(rows, ["op", "kernel", "state", "calls", "share"]),
        f"{report['outside_ops']:.1%} of the time is outside ops, in torch and Python.",
    ]
    for state, meaning in _STATES.items():
        if shares := [row["share"] for row in report["ops"] if row["state"] == state]:
            lines.append(f"{state}, {sum(shares):.1%}: {meaning}.")
    return "\n".join(lines)
