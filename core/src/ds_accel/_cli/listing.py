"""What the listing commands share: `--json`, tables, and a clean standard output."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ds_accel._discovery import CORE_COMMANDS, registry


def listing_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ds-accel {name}", description=CORE_COMMANDS[name])
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def run_listing(
    name: str,
    as_json: bool,
    gather: Callable[[], dict[str, Any]],
    render: Callable[[dict[str, Any]], str],
) -> int:
    with stdout_to_stderr():
        report = gather()
    if name != "plugins":
        report["notes"] = [*report.get("notes", []), *registry().exclusions()]
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join([render(report), *(f"note: {n}" for n in report.get("notes", []))]))
    return 0


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Divert what plugins print, through the descriptor too: drivers print from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
