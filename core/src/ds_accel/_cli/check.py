"""`ds-accel check`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from ds_accel import conformance
from ds_accel._cli.listing import listing_parser, stdout_to_stderr
from ds_accel.commands import table


def main(argv: Sequence[str]) -> int:
    parser = listing_parser("check")
    parser.add_argument("--plugin", metavar="NAME", help="check only this plugin")
    parser.add_argument(
        "--simulate", action="store_true", help="give kernels host tensors, for an interpreter"
    )
    options = parser.parse_args(argv)
    with stdout_to_stderr():
        report = conformance.check(options.plugin, simulate=options.simulate)
    problems = report.problems()
    if options.json:
        results = [dataclasses.asdict(result) for result in report.results]
        print(json.dumps({"results": results, "problems": problems}, indent=2))
    else:
        print(_render(report.results))
        print("\n".join(f"FAILED {problem}" for problem in problems) or "No problems.")
    return int(bool(problems))


def _render(results: Sequence[conformance.Result]) -> str:
    alike: dict[conformance.Result, list[str]] = {}
    for result in results:
        alike.setdefault(dataclasses.replace(result, check=""), []).append(result.check)
    rows = [
        {**dataclasses.asdict(key), "checks": ", ".join(names) if len(names) < 3 else len(names)}
        for key, names in alike.items()
    ]
    return table(rows, ["plugin", "subject", "checks", "status", "where", "detail"])
