"""The other collectives between local CPU ranks, through torch.distributed, beside gloo and MPICH.

A size is that of a rank's largest buffer.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import race
from mpi_ranks import KIB, SIZES, Ranks, label, main

Call = Callable[[], object]


def calls_for(nbytes: int, mpi: Any) -> dict[str, tuple[Callable[..., object], Call]]:
    """For each collective: torch's call, which still lacks `group`, and MPI's."""
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    whole, other = torch.zeros(2, mpi.size * (nbytes // 4 // mpi.size))
    piece = torch.zeros(len(whole) // mpi.size)
    pieces = list(whole.chunk(mpi.size)) if mpi.rank == 0 else None
    w, o, p = (tensor.numpy() for tensor in (whole, other, piece))
    return {
        "reduce-scatter": (
            partial(dist.reduce_scatter_single, piece, whole),
            partial(mpi.Reduce_scatter_block, w, p),
        ),
        "all-gather": (partial(dist.all_gather_single, whole, piece), partial(mpi.Allgather, p, w)),
        "all-to-all": (partial(dist.all_to_all_single, other, whole), partial(mpi.Alltoall, w, o)),
        "broadcast": (partial(dist.broadcast, whole, 0), partial(mpi.Bcast, w)),
        "reduce": (
            partial(dist.reduce, whole, 0),
            partial(mpi.Reduce, *((w, None) if mpi.rank else (MPI.IN_PLACE, w))),
        ),
        "gather": (partial(dist.gather, piece, pieces, 0), partial(mpi.Gather, p, w)),
        "scatter": (partial(dist.scatter, piece, pieces, 0), partial(mpi.Scatter, w, p)),
    }


def measure(options: argparse.Namespace, ranks: Ranks) -> None:
    import torch.distributed as dist

    line_up = partial(dist.barrier, ranks.ds_shm) if ranks.crowded else ranks.mpi.Barrier
    for name in options.collectives or calls_for(0, ranks.mpi):
        for nbytes in SIZES:
            through_torch, through_mpi = calls_for(nbytes, ranks.mpi)[name]
            contenders: dict[str, Call] = {
                "ds-accel": partial(through_torch, group=ranks.ds_shm),
                "gloo": through_torch,
            }
            if not ranks.crowded:  # it only spins, so with too few cores it barely moves
                contenders["MPICH"] = through_mpi
            calls = max(2, min(5 if ranks.crowded else 20, 16 * KIB**2 // nbytes))
            # A rank that only sends may return early, so each timing ends when all have.
            times = race(contenders, options.rounds, calls, line_up, line_up)
            if ranks.mpi.rank == 0:
                ours = times.pop("ds-accel")
                cells = "  ".join(f"{k} {t * 1e6:.1f} ({t / ours:.2f}x)" for k, t in times.items())
                print(f"{name} {label(nbytes):>7}, in us: ds-accel {ours * 1e6:.1f}  {cells}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", nargs="*", help="such as all-gather; else all")
    main(parser, measure)
