"""A training step at each ZeRO stage on 2 CPU ranks, beside torch-on-gloo and DeepSpeed.

With --without-native-bf16, torch and ds-accel are held to AVX2, as on a processor that lacks bf16.
"""

from __future__ import annotations

import argparse
import gc
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ds_accel
import ds_cpu
import ds_train
from harness import (
    AVX2_ONLY,
    launch_self,
    prepare_deepspeed,
    race,
    ratio_to_best_peer,
    remove_leftovers,
)
from workload import DTYPES, SETTINGS, Step, build, deepspeed_step, loss_of


def our_step(stage: int, dtype: torch.dtype) -> Step:
    model, optimizer = ds_train.prepare(build(), stage, dtype, max_grad_norm=1.0, **SETTINGS)
    accelerator = ds_accel.get_accelerator()
    switch = accelerator.fast_bf16 if dtype == torch.bfloat16 else accelerator.fast_fp32
    was_on = switch()
    switch(False)

    def step() -> None:
        switch(was_on)  # it is process-wide, and must be kept from the peers
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        switch(False)

    return step


def torch_step(stage: int, dtype: torch.dtype, gloo: Any) -> Step:
    """In bf16 this has no fp32 masters, which is less work than the other two do."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model: Any = build().to(dtype)
    if stage >= 2:
        mesh = dist.device_mesh.DeviceMesh.from_group(gloo, "cpu")
        for unit in [*model[1:-1], model]:
            reshard = stage == 3 and unit is not model
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    else:
        model = nn.parallel.DistributedDataParallel(
            model, process_group=gloo, gradient_as_bucket_view=True
        )
    params = list(model.parameters())
    if stage == 1:
        optimizer: Any = ZeroRedundancyOptimizer(
            params, torch.optim.AdamW, gloo, parameters_as_bucket_view=True, fused=True, **SETTINGS
        )
    else:
        optimizer = torch.optim.AdamW(params, fused=True, **SETTINGS)

    def step() -> None:
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(options: argparse.Namespace) -> None:
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
    # DeepSpeed and prepare() both use the default group, so each gets its own while it is built.
    dist.init_process_group("gloo")
    gloo, shm = dist.group.WORLD, dist.new_group(backend=ds_cpu.BACKEND)

    def on(group: Any, work: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            dist.group.WORLD = group
            try:
                return work()
            finally:
                dist.group.WORLD = gloo

        return run

    for name in options.dtypes:
        for stage in options.stages:
            dtype = DTYPES[name]
            contenders = {
                "ds-accel": on(shm, on(shm, lambda s=stage, d=dtype: our_step(s, d))()),
                "torch": torch_step(stage, dtype, gloo),
                "DeepSpeed": deepspeed_step(stage, dtype),
            }
            torch.manual_seed(dist.get_rank())
            times = race(contenders, options.rounds, settle=lambda: dist.barrier(shm))
            if dist.get_rank() == 0:
                cells = "  ".join(f"{who} {seconds * 1e3:.0f} ms" for who, seconds in times.items())
                print(f"{name} stage {stage}: {cells}  ratio {ratio_to_best_peer(times):.2f}x")
            del contenders
            gc.collect()
    remove_leftovers(os.environ["MASTER_PORT"])
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--without-native-bf16", action="store_true")
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(options)
    else:
        prepare_deepspeed()
        launch_self(2, OMP_NUM_THREADS="1", **(AVX2_ONLY if options.without_native_bf16 else {}))


if __name__ == "__main__":
    main()
