"""Timing contenders in one run: interleaved, after a warm-up, as medians."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "DS_CPU_ISA": "avx2"}


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    settle: Callable[[], object] = lambda: None,
    finish: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Median seconds per call.

    `settle` runs before each timing, to line ranks up. `finish` ends it, to drain a device.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for round_number in range(-2, rounds):
        shift = round_number % len(names)  # nobody always goes first
        for name in names[shift:] + names[:shift]:
            run = contenders[name]
            settle()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            finish()
            if round_number >= 0:
                samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def ratio_to_best_peer(times: Mapping[str, float], ours: str = "ds-accel") -> float:
    return min(seconds for name, seconds in times.items() if name != ours) / times[ours]


def prepare_deepspeed() -> None:
    """DeepSpeed compiles at first use, with the ninja that sits beside this Python."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("DS_ACCELERATOR", "cpu")


def remove_leftovers(port: str) -> None:
    """DeepSpeed leaves its shared memory behind, named after the job's port."""
    for leftover in Path("/dev/shm").glob(f"deepspeed_*_{port}_*"):
        leftover.unlink(missing_ok=True)


def launch_self(ranks: int, **environment: str) -> None:
    """Run this script again, with its arguments, on CPU ranks."""
    command = [sys.executable, "-m", "ds_accel", "launch", "-n", str(ranks), *sys.argv]
    subprocess.run(command, env={**os.environ, "DS_ACCEL_DEVICE": "cpu", **environment}, check=True)
