"""One DeepSpeed training script on 2 CPU ranks, with DS_ACCEL_DEEPSPEED on and off.

Both jobs stay alive and take turns. With --cold, DeepSpeed's build cache starts empty.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from harness import AVX2_ONLY, prepare_deepspeed, race, remove_leftovers


def serve() -> None:
    """A rank: it builds an engine or takes a step on request, and knows nothing of ds-accel."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    from workload import DTYPES, deepspeed_step

    for request in map(str.split, sys.stdin):
        if request:
            step = deepspeed_step(int(request[1]), DTYPES[request[0]], offload=len(request) > 2)
        step()
        print(file=replies)


class Job:
    def __init__(self, ranks: list[subprocess.Popen[str]]) -> None:
        self.ranks = ranks

    def ask(self, request: str = "") -> None:
        for rank in self.ranks:
            print(request, file=rank.stdin, flush=True)
        if not all(rank.stdout and rank.stdout.readline() for rank in self.ranks):
            raise SystemExit("a rank has failed")


@contextlib.contextmanager
def started(**environment: str) -> Iterator[Job]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
    common |= {"OMP_NUM_THREADS": "1", "DS_ACCEL_DEVICE": "cpu", **environment}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__],
            env={**os.environ, **common, "RANK": rank, "LOCAL_RANK": rank},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        yield Job(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        remove_leftovers(port)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--dtypes", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--offload", action="store_true", help="at stages 1 to 3")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--without-native-bf16", action="store_true")
    options = parser.parse_args()
    prepare_deepspeed()
    os.environ.update(AVX2_ONLY if options.without_native_bf16 else {})
    with contextlib.ExitStack() as stack:
        if options.cold:
            os.environ["TORCH_EXTENSIONS_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        jobs = {}
        for name, value in (("on", "1"), ("off", "0")):
            start = time.perf_counter()
            jobs[name] = stack.enter_context(started(DS_ACCEL_DEEPSPEED=value))
            jobs[name].ask("fp32 0")
            print(f"start to end of first step, {name}: {time.perf_counter() - start:.1f} s")
        for dtype in options.dtypes:
            for stage in options.stages:
                for job in jobs.values():
                    job.ask(f"{dtype} {stage}{' offload' * (options.offload and stage > 0)}")
                times = race({name: job.ask for name, job in jobs.items()}, options.rounds)
                cells = "  ".join(f"{who} {seconds * 1e3:.0f} ms" for who, seconds in times.items())
                print(f"{dtype} stage {stage}: {cells}  ratio {times['off'] / times['on']:.2f}x")


if __name__ == "__main__":
    serve() if "RANK" in os.environ else main()
