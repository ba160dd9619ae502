"""`ds-accel check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import faulthandler
import json
import os
import platform
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch

import ds_accel
from ds_accel import conformance
from ds_accel._cli import devices, plugins
from ds_accel._cli.listing import listing_parser, stdout_to_stderr
from ds_accel._dispatch import pins_from_environment
from ds_accel._selection import DEVICE_VARIABLE, offer_named
from ds_accel.commands import fit_threads, table
from ds_accel.conformance._full import Timing, check_jobs
from ds_accel.conformance._runner import plugins_named

_REPORT = "ds-accel-report.txt"
_LIBRARIES = ("torch", "transformers", "peft", "triton")


def main(argv: Sequence[str]) -> int:
    parser = listing_parser("check")
    add = parser.add_argument
    add("--plugin", metavar="NAME", help="check only this plugin")
    add("--simulate", action="store_true", help="give kernels host tensors, for an interpreter")
    add(
        "--full",
        action="store_true",
        help="also fine-tune and serve small random models on the selected device, time each "
        "kernel beside its reference, and write a report; it needs no network",
    )
    add("--report", type=Path, metavar="FILE", help=f"where --full writes; else {_REPORT}")
    options = parser.parse_args(argv)
    if options.report and not options.full:
        parser.error("--report needs --full")
    if options.full and options.simulate and not options.plugin:
        parser.error("with --full, --simulate needs the --plugin whose kernels the jobs are to use")
    if options.full:
        return _run_fully(options, options.report or Path(_REPORT))
    with stdout_to_stderr():
        report = conformance.check(options.plugin, simulate=options.simulate)
    if options.json:
        _print_json(report.problems(), results=report.results)
    else:
        print(_results(report.results), _verdict(report.problems()), sep="\n")
    return int(bool(report.problems()))


def _run_fully(options: argparse.Namespace, path: Path) -> int:
    # A mistyped setting is no bug to report, and must not cost an earlier report.
    plugins_named(options.plugin)
    pins_from_environment()
    if name := os.environ.get(DEVICE_VARIABLE):
        offer_named(name)
    try:
        file = path.open("w", 1, "utf-8", "backslashreplace")
    except OSError as error:
        raise ds_accel.DsAccelError(f"cannot write the report: {error}; give --report") from None
    print(f"Checking, and writing {path} as it goes ...", file=sys.stderr)
    with file, stdout_to_stderr(), _recording_crashes(file):
        results, timings, problems = _check_fully(options, file)
    if options.json:
        _print_json(problems, {"report": str(path)}, results=results, timings=timings)
    else:
        if jobs := [result for result in results if result.subject.startswith("job ")]:
            print(_results(jobs), _timings(timings), sep="\n\n", end="\n\n")
        print(_verdict(problems))
        print(f"Attach {path} to a bug report. It has every check, and describes this machine.")
    return int(bool(problems))


@contextlib.contextmanager
def _recording_crashes(file: TextIO) -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, so that the jobs' files are removed."""
    faulthandler.enable(file)
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
        faulthandler.disable()


def _check_fully(
    options: argparse.Namespace, file: TextIO
) -> tuple[list[conformance.Result], list[Timing], list[str]]:
    """Each part is written as it ends, since kernels do crash."""
    home = re.compile(rf"{re.escape(os.path.expanduser('~'))}(?=/)")

    def write(*lines: str) -> None:
        print(home.sub("~", "\n".join(lines)), file=file)

    write("This report is whole if it ends with a verdict.")
    write("\n== Plugins\n", plugins.render(plugins.gather()))
    write("\n== Devices\n", devices.render(devices.gather()))
    write("\n== Machine\n", _machine())
    report = conformance.check(options.plugin, simulate=options.simulate)
    results, timings, problems = list(report.results), list[Timing](), report.problems()
    ran = [result for result in results if result.status != "not run"]
    reasons = Counter(f"{r.plugin}: {r.detail}" for r in results if r.status == "not run")
    write("\n== Conformance\n", _results(ran), *(f"{n} not run: {x}" for x, n in reasons.items()))
    if report.ran_something():  # or the jobs would pass on another plugin's device
        print("Running and timing the jobs ...", file=sys.stderr)
        write("\n== Jobs\n")
        for found in check_jobs(options.plugin, options.simulate):
            if isinstance(found, Timing):
                timings.append(found)
            else:
                results.append(found)
                write(f"{found.subject}, {found.check}: {found.status} {found.detail}".strip())
        problems = conformance.Report(results).problems()
        write("\n== Speed\n", _timings(timings))
    write("\n== Verdict\n", _verdict(problems))
    return results, timings, problems


def _print_json(problems: list[str], more: dict[str, str] | None = None, **rows: Any) -> None:
    tables = {name: list(map(dataclasses.asdict, each)) for name, each in rows.items()}
    print(json.dumps({**tables, "problems": problems, **(more or {})}, indent=2))


def _machine() -> str:
    """It will be made public, so it names no host, and has only our own settings."""
    import importlib_metadata

    facts = {"system": platform.platform(), "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib_metadata.PackageNotFoundError):
            facts[name] = importlib_metadata.version(name)
    facts["processor"] = str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))
    try:
        fit_threads()
        accelerator = ds_accel.get_accelerator()
        memory = f"{accelerator.total_memory() / 2**30:.1f} GiB"
        facts["device"] = f"{accelerator.name}, {accelerator.device_description()}, {memory}"
    except RuntimeError as error:
        facts["device"] = str(error)
    facts["threads"] = str(torch.get_num_threads())
    ours = (name for name in sorted(os.environ) if name.startswith(("DS_ACCEL_", "DS_CPU_")))
    facts |= {name: os.environ[name] for name in ours if not re.search("KEY|CACHE$", name)}
    return "\n".join(f"{name}: {value}" for name, value in facts.items())


def _verdict(problems: list[str]) -> str:
    return "\n".join(f"FAILED {problem}" for problem in problems) or "No problems."


def _results(results: Sequence[conformance.Result]) -> str:
    alike: dict[conformance.Result, list[str]] = {}
    for result in results:
        name = result.check if result.subject.startswith("job ") else ""
        alike.setdefault(dataclasses.replace(result, check=name), []).append(result.check)
    rows = [
        {**dataclasses.asdict(key), "checks": ", ".join(names) if len(names) < 3 else len(names)}
        for key, names in alike.items()
    ]
    return table(rows, ["plugin", "subject", "checks", "status", "where", "detail"])


def _timings(timings: Sequence[Timing]) -> str:
    rows = [
        {
            **dataclasses.asdict(each),
            "kernel ms": f"{each.seconds * 1e3:.2f}",
            "reference ms": f"{each.reference_seconds * 1e3:.2f}",
            "speed-up": f"{each.reference_seconds / each.seconds:.2f}x",
        }
        for each in timings
    ]
    columns = ["op", "kernel", "calls", "kernel ms", "reference ms", "speed-up", "work"]
    return table(rows, columns) if rows else "No kernel was timed."
