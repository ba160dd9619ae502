"""A fine-tuning step of SmolLM2-135M: time and peak memory, beside torch and the products alone.

Each contender has its own processes, so that it has its own peak and its own process-wide settings.
They take turns, and only one runs at a time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import socket
import statistics
import time
from multiprocessing.connection import Connection

from harness import AVX2_ONLY

PEERS = ("fp32", "autocast", "compiled", "bf16", "peft", "qlora")
OURS = (
    "ds-accel",
    "ds-accel-adamw",
    "ds-accel-fp32",
    "ds-accel-matmul",
    "ds-accel-int8",
    "ds-accel-int4",
)
PRODUCTS = "products"
HOPELESS = 4  # times the fastest contender's step, beyond which one timing is enough


def serve(name: str, options: argparse.Namespace, env: dict[str, str], pipe: Connection) -> None:
    os.environ.update(env)
    import ds_accel
    from finetuning_steps import build

    accelerator = ds_accel.get_accelerator()
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    step = build(name, options)
    pipe.send(accelerator.device_description())
    while pipe.recv():
        start = time.perf_counter()
        step()
        accelerator.synchronize()
        pipe.send((time.perf_counter() - start, accelerator.max_memory_allocated() - before))


class Contender:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(options.ranks))
        env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // options.ranks))
        context, self.pipes = multiprocessing.get_context("spawn"), []
        for rank in range(options.ranks):
            ours, theirs = context.Pipe()
            mine = env | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            context.Process(target=serve, args=(name, options, mine, theirs)).start()
            theirs.close()
            self.pipes.append(ours)
        self.times: list[float] = []
        self.peak = 0

    def ask(self, goes_on: bool) -> None:
        for pipe in self.pipes:
            pipe.send(goes_on)

    def step(self) -> None:
        self.ask(True)
        times, peaks = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        self.times.append(max(times))
        self.peak = max(peaks)

    def median(self) -> float:
        return statistics.median(self.times[1:])  # the first is the warm-up


def compare(options: argparse.Namespace) -> None:
    contenders = {name: Contender(name, options) for name in options.contenders}
    (device,) = {pipe.recv() for each in contenders.values() for pipe in each.pipes}
    print(f"{device}: {options.ranks} x {options.batch} x {options.length} tokens")
    running = list(contenders.values())
    for number in range(options.rounds + 1):
        for contender in running:
            contender.step()
        if number:
            best = min(each.median() for each in running)
            running = [each for each in running if each.median() < HOPELESS * best]
        running.append(running.pop(0))  # nobody always goes first
    times = {name: contender.median() for name, contender in contenders.items()}
    peers = [times[name] for name in PEERS if name in times]
    for name, contender in contenders.items():
        contender.ask(False)
        line = f"{name:<15}{times[name]:8.3f} s {contender.peak / 2**20:7,.0f} MiB"
        if name in OURS and peers:
            line += f"  {min(peers) / times[name]:.2f}x the fastest peer"
        if name in OURS and PRODUCTS in times:
            line += f"  {times[name] / times[PRODUCTS]:.2f} of the products' time"
        print(line)


def peers_in_reach() -> tuple[str, ...]:
    """Without native bf16, one step of a bf16 peer takes minutes."""
    import torch

    import ds_accel

    return PEERS[:3] if torch.bfloat16 in ds_accel.get_accelerator().native_dtypes() else PEERS[:1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, (*OURS, *PEERS, PRODUCTS)
    add("--contenders", nargs="+", choices=names, help="by default, ours and those in reach")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--batch", type=int, default=4, help="sequences on each rank")
    add("--length", type=int, default=256)
    add("--ranks", type=int, default=1)
    add("--stage", type=int, default=0, help="ours; the peers use DDP")
    add("--lora", type=int, metavar="RANK")
    add("--no-optimizer", action="store_true", help="the forward and backward passes alone")
    add("--loss-alone", action="store_true", help="beside torch's linear_cross_entropy")
    add("--chunked", action="store_true", help="give that its options for saving memory")
    add("--rounds", type=int, default=5)
    add("--avx2", action="store_true", help="hold everyone to AVX2")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2_ONLY)
    options.contenders = options.contenders or [OURS[0], *peers_in_reach(), PRODUCTS]
    compare(options)


if __name__ == "__main__":
    main()
