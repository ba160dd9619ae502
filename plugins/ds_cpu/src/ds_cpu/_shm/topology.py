"""Finding out, together, which ranks really share memory."""

from __future__ import annotations

import os
import struct
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ds_accel import DsAccelError, FallbackWarning
from ds_cpu._shm.mailbox import Mailbox, segment_bytes
from ds_cpu._shm.segment import Address, Segment

_REASON_BYTES = 200
_CORE_BYTES = 512


@dataclass
class Topology:
    hosts: list[list[int]]  # group ranks; the first of each host speaks for it between hosts
    mailbox: Mailbox  # among the ranks of our host


def discover(gloo: Any, global_ranks: list[int]) -> Topology:
    rank, size = gloo.rank(), gloo.size()
    name, own, reason = global_ranks[rank], None, ""
    try:
        alone = Mailbox([], [name], 0, crowded=False)
        if size == 1:
            return Topology([[0]], alone)
        own = Segment.create(segment_bytes(size))
    except OSError as error:
        reason = f"rank {name} could not get shared memory: {error.strerror}"
    except DsAccelError as error:  # the others must not be left waiting for us
        _worst(gloo, f"!rank {name}: {error}")
        raise
    if (reason := _worst(gloo, reason)).startswith("!"):
        raise DsAccelError(reason[1:])
    if own is None or reason:
        _warn(rank, f"ds_shm is using gloo, because {reason}")
        return Topology([[peer] for peer in range(size)], alone)

    seen: list[Segment | None] = []
    for peer, packed in enumerate(_exchange(gloo, struct.pack("4Q", *own.address))):
        address = Address(*struct.unpack("4Q", packed))
        try:
            seen.append(own if peer == rank else Segment.open(address, own.size))
        except OSError as error:
            seen.append(None)
            reason = f"rank {name} could not open rank {global_ranks[peer]}'s: {error.strerror}"
    hosts = group_by_sight(_exchange(gloo, bytes(segment is not None for segment in seen)))
    allowed = sum(1 << core % (8 * _CORE_BYTES) for core in os.sched_getaffinity(0))
    masks = _exchange(gloo, allowed.to_bytes(_CORE_BYTES))
    if reason := _worst(gloo, reason):
        _warn(rank, f"ds_shm is using gloo in place of shared memory, because {reason}")

    local = next(host for host in hosts if rank in host)
    if len(local) == 1:
        return Topology(hosts, alone)
    cores = 0
    for peer in local:
        cores |= int.from_bytes(masks[peer])
    segments = [segment for peer, segment in enumerate(seen) if segment and peer in local]
    names = [global_ranks[peer] for peer in local]
    return Topology(
        hosts, Mailbox(segments, names, local.index(rank), cores.bit_count() < len(local))
    )


def group_by_sight(sight: list[bytes]) -> list[list[int]]:
    """Hosts, in which every rank sees the memory of every other."""
    hosts: list[list[int]] = []
    for rank, sees in enumerate(sight):
        for host in hosts:
            if all(sees[peer] and sight[peer][rank] for peer in host):
                host.append(rank)
                break
        else:
            hosts.append([rank])
    return hosts


def _warn(rank: int, message: str) -> None:
    if rank == 0:
        warnings.warn(message, FallbackWarning, stacklevel=3)


def _worst(gloo: Any, problem: str) -> str:
    """One of the ranks' problems, the same on all, or "". One that starts with "!" comes first."""
    padded = problem.encode()[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0")
    problems = [text.rstrip(b"\0").decode(errors="replace") for text in _exchange(gloo, padded)]
    return max(problems, key=lambda text: (text.startswith("!"), bool(text)))


def _exchange(gloo: Any, data: bytes) -> list[bytes]:
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(gloo.size())]
    gloo.allgather([everyone], [mine]).wait()
    return [bytes(tensor.tolist()) for tensor in everyone]
