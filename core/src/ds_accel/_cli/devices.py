"""`ds-accel devices`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ds_accel import _selection
from ds_accel._cli.listing import listing_parser, run_listing
from ds_accel._foreign import run_probe
from ds_accel.commands import table
from ds_accel.errors import DeviceError


def main(argv: Sequence[str]) -> int:
    return run_listing("devices", listing_parser("devices").parse_args(argv).json, gather, render)


def gather() -> dict[str, Any]:
    notes = [_selection.unclaimed_device_notice()]
    selected = None
    try:
        selected = _selection.choose(os.environ.get(_selection.DEVICE_VARIABLE) or None).name
    except DeviceError as error:
        notes.append(f"nothing is selected: {error}")
    rows = []
    for plugin, offer in _selection.device_offers():
        probe = run_probe(offer.probe)
        rows.append(
            {
                "name": offer.name,
                "type": offer.device_type,
                "plugin": plugin,
                "priority": offer.priority,
                "state": probe.state,
                "reason": probe.reason,
            }
        )
    return {"selected": selected, "devices": rows, "notes": list(filter(None, notes))}


def render(report: dict[str, Any]) -> str:
    rows = [
        {**row, "selected": "yes" if row["name"] == report["selected"] else ""}
        for row in report["devices"]
    ]
    return table(rows, ["name", "type", "plugin", "priority", "state", "selected", "reason"])
