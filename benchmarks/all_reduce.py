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
    rank, size = world.rank, world.size
    if not crowded:  # the two peers only spin, so with too few cores they barely move
        import deepspeed

        deepspeed.init_distributed("gloo")
    results = {}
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
        times = results[nbytes] = race(contenders, options.rounds, calls, line_up)
        if rank == 0:
            peers = {k: times[k] for k in ("ds-accel", "gloo", "DeepSpeed", "MPICH") if k in times}
            halves = max(times["bf16"], times["fp16"]) / times["ds-accel"]
            cells = "  ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in times.items())
            print(
                f"{label(nbytes):>7}, in us: {cells}  ratio {ratio_to_best_peer(peers):.2f}x"
                f"  16-bit/fp32 {halves:.2f}",
                flush=True,
            )
    if rank == 0 and options.plot:
        plot(results, options.plot, size)


def plot(results: dict[int, dict[str, float]], path: str, ranks: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in ("gloo", "DeepSpeed", "MPICH", "ds-accel"):
        if name in results[SIZES[0]]:
            axes.loglog(SIZES, [results[size][name] * 1e6 for size in SIZES], "o-", label=name)
    axes.set_xticks(SIZES, map(label, SIZES))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set(title=f"fp32 all-reduce, {ranks} ranks", ylabel="microseconds (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE")
    main(parser, measure)
