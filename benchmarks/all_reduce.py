"""All-reduce between local CPU ranks, beside gloo, DeepSpeed and MPICH.

It starts its ranks with mpiexec, so that every contender runs in the same processes.
"""

from __future__ import annotations

import argparse
import os
import socket
import subprocess
import sys
from functools import partial
from typing import Any

from harness import prepare_deepspeed, race, ratio_to_best_peer, remove_leftovers

KIB = 1024
SIZES = [4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, KIB**2, 4 * KIB**2, 16 * KIB**2]


def label(size: int) -> str:
    return f"{size // KIB**2} MiB" if size >= KIB**2 else f"{size // KIB} KiB"


def start_ranks(ranks: int) -> None:
    prepare_deepspeed()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCEL_DEVICE="cpu")
    try:
        subprocess.run(["mpiexec", "-n", str(ranks), sys.executable, *sys.argv], check=True)
    finally:
        remove_leftovers(port)


def measure(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, size = world.rank, world.size
    cpus = sorted(os.sched_getaffinity(0))
    crowded = size > len(cpus)
    if not crowded:
        os.sched_setaffinity(0, [cpus[rank]])
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size)
    )

    import torch
    import torch.distributed as dist

    import ds_cpu
    from ds_accel.distributed import inference_all_reduce

    dist.init_process_group("gloo")
    ours = dist.new_group(backend=ds_cpu.BACKEND)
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
    dist.destroy_process_group()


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    if "PMI_RANK" in os.environ:
        measure(options)
    else:
        start_ranks(options.ranks)


if __name__ == "__main__":
    main()
