"""Starting a benchmark's ranks with mpiexec, so that every contender runs in the same processes."""

from __future__ import annotations

import argparse
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from harness import AVX2_ONLY, prepare_deepspeed, remove_leftovers

KIB = 1024
SIZES = [4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, KIB**2, 4 * KIB**2, 16 * KIB**2]


class Ranks(NamedTuple):
    """torch's default group is on gloo."""

    mpi: Any
    ds_shm: Any
    crowded: bool  # there are more ranks than cores


def label(size: int) -> str:
    return f"{size // KIB**2} MiB" if size >= KIB**2 else f"{size // KIB} KiB"


def main(
    parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace, Ranks], None]
) -> None:
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--avx2", action="store_true", help="hold our kernels to AVX2")
    options = parser.parse_args()
    if "PMI_RANK" not in os.environ:
        _start(options)
        return
    ranks = _join()
    measure(options, ranks)
    import torch.distributed as dist

    dist.destroy_process_group()


def _start(options: argparse.Namespace) -> None:
    prepare_deepspeed()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, OMP_NUM_THREADS="1")
    os.environ.update(AVX2_ONLY if options.avx2 else {}, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(DS_ACCEL_DEVICE="cpu")
    try:
        subprocess.run(["mpiexec", "-n", str(options.ranks), sys.executable, *sys.argv], check=True)
    finally:
        remove_leftovers(port)


def _join() -> Ranks:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, size = str(world.rank), str(world.size)
    cpus = sorted(os.sched_getaffinity(0))
    crowded = world.size > len(cpus)
    if not crowded:
        os.sched_setaffinity(0, [cpus[world.rank]])
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)

    import torch.distributed as dist

    import ds_cpu

    dist.init_process_group("gloo")
    return Ranks(world, dist.new_group(backend=ds_cpu.BACKEND), crowded)
