"""`ds-accel check`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import faulthandler
import json
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import torch

import ds_accel
from ds_accel import conformance
from ds_accel._cli import devices, plugins
from ds_accel._cli.listing import listing_parser, stdout_to_stderr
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
    plugins_named(options.plugin)  # before an earlier report is replaced
    timings: list[Timing] = []
    path = options.report or Path(_REPORT)
    try:
        file = path.open("w", 1, "utf-8", "backslashreplace") if options.full else None
    except OSError as error:
        parser.error(f"the report cannot be written: {error}; give another --report")
    with stdout_to_stderr(), file or contextlib.nullcontext():
        if file:
            report = _check_fully(options, file, timings)
        else:
            report = conformance.check(options.plugin, simulate=options.simulate)
    problems = report.problems()
    if options.json:
        found = {"results": list(map(dataclasses.asdict, report.results)), "problems": problems}
        more = {"timings": list(map(dataclasses.asdict, timings)), "report": str(path)}
        print(json.dumps(found | more if options.full else found, indent=2))
    elif options.full:
        jobs = [result for result in report.results if result.subject.startswith("job ")]
        print(_results(jobs), _timings(timings), _verdict(report), sep="\n\n")
        print(f"Attach {path} to a bug report. It has every check, and describes this machine.")
    else:
        print(_results(report.results), _verdict(report), sep="\n")
    return int(bool(problems))


def _check_fully(
    options: argparse.Namespace, file: TextIO, timings: list[Timing]
) -> conformance.Report:
    """Each part is written as it ends, and a crash leaves its traceback, since kernels do crash."""

    def section(title: str, text: str) -> None:
        print(f"== {title}\n\n{text}\n", file=file)

    section("Plugins", plugins.render(plugins.gather()))
    faulthandler.enable(file)
    try:
        section("Devices", devices.render(devices.gather()))
        section("Machine", _machine())
        print("Checking conformance ...", file=sys.stderr)
        results = conformance.check(options.plugin, simulate=options.simulate).results
        section("Conformance", _results(results))
        print("Running and timing the jobs ...", file=sys.stderr)
        found = list(check_jobs(options.plugin, options.simulate))
    finally:
        faulthandler.disable()
    jobs = [each for each in found if isinstance(each, conformance.Result)]
    timings += [each for each in found if isinstance(each, Timing)]
    section("Jobs", _results(jobs))
    section("Speed", _timings(timings))
    section("Verdict", _verdict(report := conformance.Report(results + jobs)))
    return report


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
    except (ds_accel.DsAccelError, RuntimeError) as error:
        facts["device"] = str(error)
    facts["threads"] = str(torch.get_num_threads())
    ours = (name for name in sorted(os.environ) if name.startswith(("DS_ACCEL_", "DS_CPU_")))
    facts |= {name: os.environ[name] for name in ours if "KEY" not in name}
    return "\n".join(f"{name}: {value}" for name, value in facts.items())


def _verdict(report: conformance.Report) -> str:
    return "\n".join(f"FAILED {problem}" for problem in report.problems()) or "No problems."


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
