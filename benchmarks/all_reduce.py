"""All-reduce between local CPU ranks, beside gloo, DeepSpeed and MPICH."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

from harness import race, ratio_to_best_peer
from mpi_ranks import KIB, SIZES, Ranks, label, main


def measure(options: argparse.Namespace, ranks: Ranks) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    from ds_accel.distributed import inference_all_reduce

    world, ours, crowded = ranks
    if not crowded:  # the two peers only spin, so with too few cores they barely move
        import deepspeed

        deepspeed.init_distributed("gloo")
    for nbytes in SIZES:

        def data(dtype: Any = torch.float32, nbytes: int = nbytes) -> Any:
            # Repeated sums end in infinities, which cost the same as any other value.
            return torch.randn(nbytes // dtype.itemsize).to(dtype)

        contenders = {
            "ds-accel": partial(inference_all_reduce, data(), group=ours),
            "bf16": partial(inference_all_reduce, data(torch.bfloat16), group=ours),
            "fp16": partial(inference_all_reduce, data(torch.float16), group=ours),
            "dist.all_reduce on ds_shm": partial(dist.all_reduce, data(), group=ours),
            "gloo": partial(dist.all_reduce, data()),
        }
        if not crowded:
            contenders["DeepSpeed"] = partial(deepspeed.comm.inference_all_reduce, data())
            contenders["MPICH"] = partial(world.Allreduce, MPI.IN_PLACE, data().numpy())
        calls = max(2, min(5 if crowded else 100, 16 * KIB**2 // nbytes))
        line_up = partial(dist.barrier, ours) if crowded else world.Barrier
        times = race(contenders, options.rounds, calls, line_up)
        if world.rank == 0:
            peers = {k: times[k] for k in ("ds-accel", "gloo", "DeepSpeed", "MPICH") if k in times}
            halves = max(times["bf16"], times["fp16"]) / times["ds-accel"]
            cells = "  ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in times.items())
            print(
                f"{label(nbytes):>7}, in us: {cells}  ratio {ratio_to_best_peer(peers):.2f}x"
                f"  16-bit/fp32 {halves:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), measure)
