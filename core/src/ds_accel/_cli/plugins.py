"""`ds-accel plugins`, which imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ds_accel._cli.listing import listing_parser, run_listing
from ds_accel._discovery import label, registry
from ds_accel.commands import table

_MOST_NAMES = 4


def main(argv: Sequence[str]) -> int:
    return run_listing("plugins", listing_parser("plugins").parse_args(argv).json, gather, render)


def gather() -> dict[str, Any]:
    return {
        "plugins": [
            {
                "name": plugin.name,
                "package": plugin.distribution,
                "version": plugin.version,
                "status": plugin.status,
                "reason": plugin.reason,
                "devices": [offer.name for offer in plugin.devices],
                "declares": [label(offer.name, offer.format) for offer in plugin.contracts],
                "ops": sorted({offer.op for offer in plugin.kernels}),
                "commands": [command.name for command in plugin.commands],
            }
            for plugin in registry().plugins
        ]
    }


def render(report: dict[str, Any]) -> str:
    if not report["plugins"]:
        return "No plugins are installed: the core runs on the host, with reference kernels."
    rows = [{**row, "detail": row["reason"] or _provides(row)} for row in report["plugins"]]
    return table(rows, ["name", "package", "version", "status", "detail"])


def _provides(row: dict[str, Any]) -> str:
    kinds = [kind for kind in ("devices", "declares", "ops", "commands") if row[kind]]
    # A long list of ops would not fit on a line; --json and `ds-accel ops` have their names.
    counted = {kind for kind in ("declares", "ops") if len(row[kind]) > _MOST_NAMES}
    return "; ".join(f"{k}: {len(row[k]) if k in counted else ', '.join(row[k])}" for k in kinds)
