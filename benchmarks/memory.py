"""Peak memory per rank at each ZeRO stage, for a model of 100M parameters built on meta."""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist

import ds_accel
import ds_train
from ds_accel import distributed
from harness import launch_self
from workload import DTYPES, build, loss_of

SETUPS = {
    **{name: (dtype, None) for name, dtype in DTYPES.items()},
    "lean": (torch.bfloat16, ds_train.LeanAdamW),
}


def measure(stage: int, setup: str) -> None:
    distributed.init_process_group()
    accelerator = ds_accel.get_accelerator()
    with torch.device("meta"):
        model = build(width=768, layers=14, heads=12)
    count = sum(param.numel() for param in model.parameters())
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    dtype, kind = SETUPS[setup]
    model, optimizer = ds_train.prepare(model, stage, dtype, optimizer=kind, max_grad_norm=1.0)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.tensor(accelerator.max_memory_allocated() - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{setup} stage {stage}: {peak / 2**20:.0f} MiB ({count / 1e6:.0f}M parameters)")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--stages", nargs="+", type=int, choices=range(4), default=range(4))
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(int(os.environ["STAGE"]), os.environ["SETUP"])
        return
    for setup in options.setups:
        for stage in options.stages:  # new processes each time, so that no run inherits a heap
            launch_self(options.ranks, STAGE=str(stage), SETUP=setup)


if __name__ == "__main__":
    main()
