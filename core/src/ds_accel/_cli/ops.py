"""`ds-accel ops`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import ds_accel.ops  # noqa: F401  (defines the ops)
from ds_accel._cli.listing import run_listing, table
from ds_accel._discovery import registry
from ds_accel._dispatch import OPS, Op, Verdict
from ds_accel._foreign import run_probe
from ds_accel._selection import device_offers
from ds_accel.errors import ConfigurationError
from ds_accel.offers import Request

_DTYPES = ("float32", "bfloat16", "float16")


def main(argv: Sequence[str]) -> int:
    return run_listing("ops", argv, _gather, _render)


def _gather() -> dict[str, Any]:
    probes = [(offer.device_type, run_probe(offer.probe)) for _, offer in device_offers()]
    usable = {"cpu", *(kind for kind, probe in probes if probe.state == "ready")}
    unusable = {kind: probe for kind, probe in probes if kind not in usable}
    notes = [
        f"plugin {plugin.name!r} offers {offer.name!r} for {offer.op!r}, which is not an op here"
        for plugin in registry().active
        for offer in plugin.kernels
        if offer.op not in OPS
    ]
    rows = []
    for op in OPS.values():
        for kind in sorted(usable | {offer.device_type for offer in op.offers()}):
            for dtype in _DTYPES:
                if kind in unusable:
                    verdicts = _all(op, kind, unusable[kind].state, unusable[kind].reason)
                else:
                    verdicts = _judge(op, kind, dtype, notes)
                rows.append(_row(op, kind, dtype, verdicts))
    return {"ops": rows, "notes": list(dict.fromkeys(notes))}


def _all(op: Op[Any], kind: str, outcome: str, reason: str) -> list[Verdict]:
    return [Verdict(o.name, outcome, reason) for o in op.offers() if o.device_type == kind]


def _judge(op: Op[Any], kind: str, dtype: str, notes: list[str]) -> list[Verdict]:
    try:
        device = torch.device(kind)
    except RuntimeError:
        return _all(op, kind, "absent", f"torch has no device type {kind!r}")
    try:
        return op.judge(Request(device, (getattr(torch, dtype),) * op.dtype_count))
    except ConfigurationError as error:
        notes.append(str(error))
        return _all(op, kind, "broken", "a setting is wrong; see the note")


def _row(op: Op[Any], kind: str, dtype: str, verdicts: list[Verdict]) -> dict[str, Any]:
    return {
        "op": op.name,
        "device": kind,
        "dtype": dtype,
        "selected": next((v.kernel for v in verdicts if v.outcome == "selected"), None),
        "kernels": [
            {"kernel": v.kernel, "outcome": v.outcome, "reason": v.reason} for v in verdicts
        ],
    }


def _render(report: dict[str, Any]) -> str:
    alike: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in report["ops"]:
        alike.setdefault((row["op"], row["device"], repr(row["kernels"])), []).append(row)
    lines = []
    for (op, device, _), rows in alike.items():
        dtypes = "all" if len(rows) == len(_DTYPES) else ", ".join(row["dtype"] for row in rows)
        heading = {"op": op, "device": device, "dtypes": dtypes}
        for kernel in rows[0]["kernels"]:
            lines.append({**heading, **kernel})
            heading = dict.fromkeys(heading, "")
    return table(lines, ["op", "device", "dtypes", "kernel", "outcome", "reason"])
