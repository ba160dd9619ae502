"""Training steps between two network namespaces on a shaped link, beside DDP.

Needs `unshare`, `nsenter` and iproute2. Bytes are read from the interface, headers included.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ds_train
from harness import race
from workload import SETTINGS, Step, build, loss_of


def bytes_out() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.strip().startswith("link"))


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, clip: bool = False) -> Step:
    def step() -> None:
        loss_of(model).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{options.store}", rank=options.rank, world_size=2)
    ddp = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
    adamw = torch.optim.AdamW(ddp.parameters(), fused=True, **SETTINGS)
    contenders = {"DDP": stepper(ddp, adamw, clip=True)}
    for kind, schedule in [
        (ds_train.OneBitAdam, {"freeze_step": 8}),
        (ds_train.OneBitLamb, {"freeze_step": 8}),
        (ds_train.ZeroOneAdam, {"var_freeze_step": 8}),  # it synchronises at every step here
    ]:
        model = build()
        optimizer = kind(model.parameters(), max_grad_norm=1.0, **SETTINGS, **schedule)
        contenders[kind.__name__] = stepper(model, optimizer)
    torch.manual_seed(options.rank)
    sent = {}
    for name, step in contenders.items():
        for count in (10, 5):  # past the warm-up, then measured
            dist.barrier()
            before = bytes_out()
            for _ in range(count):
                step()
        dist.barrier()
        sent[name] = (bytes_out() - before) / count
    times = race(contenders, options.rounds, settle=dist.barrier)
    for name in contenders if options.rank == 0 else ():
        speed = f"{times[name] * 1e3:4.0f} ms ({times['DDP'] / times[name]:.2f}x)"
        volume = f"{sent[name] / 1e6:5.2f} MB (1/{sent['DDP'] / sent[name]:.1f})"
        print(f"{options.mbit} Mbit/s  {name:<12} {speed}  {volume}")
    dist.destroy_process_group()


def connect(options: argparse.Namespace) -> None:
    """Runs in one new namespace, and makes the other."""
    holder = subprocess.Popen(
        ["unshare", "-n", "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with holder, tempfile.TemporaryDirectory() as folder:
        holder.stdout.readline()
        sides = [[], ["nsenter", "-n", "-t", str(holder.pid)]]
        pair = f"ip link add name link0 type veth peer name link1 netns {holder.pid}"
        subprocess.run(pair.split(), check=True)
        ranks, shaping = [], f"tbf rate {options.mbit}mbit burst 128k latency 99ms"
        for rank, side in enumerate(sides):
            for command in (
                f"ip address add 10.0.0.{rank + 1}/24 dev link{rank}",
                f"ip link set link{rank} up",
                "ip link set lo up",
                f"tc qdisc add dev link{rank} root {shaping}",
            ):
                subprocess.run([*side, *command.split()], check=True)
        for rank, side in enumerate(sides):
            env = {"GLOO_SOCKET_IFNAME": f"link{rank}", "OMP_NUM_THREADS": "1"}
            own = ["--rank", str(rank), "--store", f"{folder}/store"]
            ranks.append(
                subprocess.Popen([*side, sys.executable, *sys.argv, *own], env=os.environ | env)
            )
        statuses = [rank.wait() for rank in ranks]
    sys.exit(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=15)
    for internal, kind in (("--inside", int), ("--rank", int), ("--store", str)):
        parser.add_argument(internal, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.store:
        measure(options)
    elif options.inside:
        connect(options)
    else:
        os.execvp("unshare", ["unshare", "-rn", sys.executable, *sys.argv, "--inside", "1"])


if __name__ == "__main__":
    main()
