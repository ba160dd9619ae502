"""`ds-accel ops`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ds_accel._cli import job_ops, signatures
from ds_accel._cli.listing import listing_parser, run_listing, stdout_to_stderr
from ds_accel._discovery import label, registry
from ds_accel._dispatch import Verdict, declared
from ds_accel._foreign import run_probe
from ds_accel._selection import device_offers, get_accelerator
from ds_accel.commands import table
from ds_accel.contracts import Op
from ds_accel.errors import ConfigurationError, DeviceError
from ds_accel.offers import DeviceOffer, Request

Row = dict[str, Any]


def main(argv: Sequence[str]) -> int:
    parser = listing_parser("ops")
    add = parser.add_argument
    add(
        "--all",
        action="store_true",
        help="show every device and kernel, and why it was or was not chosen",
    )
    add("--describe", nargs="*", metavar="OP", help="give the kernels' signatures, as Markdown")
    add(
        "--for",
        dest="job",
        metavar="COMMAND",
        help="run a sample of finetune or serve on the selected device, and show the ops that it "
        "calls, which of them fall back, and their shares of its time",
    )
    add("--model", help="the model for --for, by hub name or folder; else a small random Llama")
    options = parser.parse_args(argv)
    if options.model and not options.job:
        parser.error("--model needs --for")
    if options.job:
        if options.all or options.describe is not None:
            parser.error("--for takes neither --all nor --describe")
        gather = partial(job_ops.gather, options.job, options.model)
        return run_listing("ops", options.json, gather, job_ops.render)
    if options.describe is None:
        return run_listing("ops", options.json, _gather, _in_full if options.all else _in_brief)
    if options.json or options.all:
        parser.error("--describe takes neither --json nor --all")
    texts, status = [], 0
    with stdout_to_stderr():
        for name in options.describe or registry().contracts:
            try:
                texts.append(signatures.describe(declared(name)))
            except ConfigurationError as error:
                print(f"ds-accel ops: {error}", file=sys.stderr)
                status = 1
    print("\n\n".join(texts))
    return status


def _gather() -> dict[str, Any]:
    probes = [(offer, run_probe(offer.probe)) for _, offer in device_offers()]
    ready = [offer for offer, probe in probes if probe.state == "ready"]
    usable = {"cpu", *(offer.device_type for offer in ready)}
    unusable = {o.device_type: probe for o, probe in probes if o.device_type not in usable}
    notes = [
        f"plugin {plugin.name!r} offers {offer.name!r} for {label(offer.op, offer.format)!r}, "
        "which is not an op here"
        for plugin in registry().active
        for offer in plugin.kernels
        if label(offer.op, offer.format) not in registry().contracts
    ]
    notes += _register_device_types(ready)
    rows = []
    for name in registry().contracts:
        try:
            op = declared(name)
        except ConfigurationError as error:
            notes.append(str(error))
            continue
        for kind in sorted(usable | {offer.device_type for offer in op.selector.offers()}):
            for dtype in op.checked:
                if kind in unusable:
                    verdicts = _all(op, kind, unusable[kind].state, unusable[kind].reason)
                else:
                    verdicts = _judge(op, kind, dtype, notes)
                rows.append(_row(op, kind, dtype, verdicts))
    return {"ops": rows, "notes": list(dict.fromkeys(notes))}


def _register_device_types(ready: list[DeviceOffer]) -> list[str]:
    """torch learns an outside vendor's device type only when its plugin loads. Returns faults."""
    faults = []
    for offer in ready:
        if _device_named(offer.device_type) is None:
            try:
                get_accelerator(offer.name)
            except DeviceError as error:
                faults.append(str(error))
    return faults


def _device_named(kind: str) -> torch.device | None:
    try:
        return torch.device(kind)
    except RuntimeError:
        return None


def _all(op: Op, kind: str, outcome: str, reason: str) -> list[Verdict]:
    return [Verdict(o.name, outcome, reason) for o in op.selector.offers() if o.device_type == kind]


def _judge(op: Op, kind: str, dtype: torch.dtype, notes: list[str]) -> list[Verdict]:
    if (device := _device_named(kind)) is None:
        return _all(op, kind, "absent", f"torch has no device type {kind!r}")
    try:
        return op.selector.judge(Request(device, op.selector.dtypes_with(dtype), op.format))
    except ConfigurationError as error:
        notes.append(str(error))
        return _all(op, kind, "broken", "a setting is wrong; see the note")


def _row(op: Op, kind: str, dtype: torch.dtype, verdicts: list[Verdict]) -> Row:
    return {
        "op": op.name,
        "device": kind,
        "dtype": str(dtype).removeprefix("torch."),
        "selected": next((v.kernel for v in verdicts if v.outcome == "selected"), None),
        "kernels": [
            {"kernel": v.kernel, "outcome": v.outcome, "reason": v.reason} for v in verdicts
        ],
        **({"format": op.format} if op.format else {}),
    }


def _grouped(rows: list[Row], field: str) -> Iterator[tuple[str, str, str, Any]]:
    """Each op and device with each value of the field, and the dtypes that have it, or "all"."""
    places: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        places.setdefault((label(row["op"], row.get("format")), row["device"]), []).append(row)
    for place, own in places.items():
        for value in {repr(row[field]): row[field] for row in own}.values():
            dtypes = [row["dtype"] for row in own if row[field] == value]
            yield *place, "all" if len(dtypes) == len(own) else ", ".join(dtypes), value


def _in_full(report: dict[str, Any]) -> str:
    lines = []
    for op, device, dtypes, kernels in _grouped(report["ops"], "kernels"):
        heading = {"op": op, "device": device, "dtypes": dtypes}
        for kernel in kernels:
            lines.append({**heading, **kernel})
            heading = dict.fromkeys(heading, "")
    return table(lines, ["op", "device", "dtypes", "kernel", "outcome", "reason"])


def _in_brief(report: dict[str, Any]) -> str:
    ready = (o.device_type for _, o in device_offers() if run_probe(o.probe).state == "ready")
    with stdout_to_stderr():
        devices = sorted({"cpu", *ready})
    rows = [row for row in report["ops"] if row["device"] in devices]
    lines: dict[str, Row] = {}
    for op, device, dtypes, kernel in _grouped(rows, "selected"):
        line = lines.setdefault(op, {"op": op, **dict.fromkeys(devices, "")})
        cell = (kernel or "none") + ("" if dtypes == "all" else f" ({dtypes})")
        line[device] += f", {cell}" if line[device] else cell
    faults = {
        f"{kernel['kernel']} is broken: {kernel['reason']}": None
        for row in rows
        for kernel in row["kernels"]
        if kernel["outcome"] == "broken"
    }
    report["notes"] += [*faults, "--all shows the other kernels, and why each was not chosen"]
    return table(list(lines.values()), ["op", *devices])
