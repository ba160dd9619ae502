"""Finding out, together, which ranks really share memory."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ds_accel import DsAccelError, FallbackWarning
from ds_cpu import _library
from ds_cpu._shm.mailbox import Mailbox, segment_bytes
from ds_cpu._shm.segment import Address, Segment

_REASON_BYTES = 200
_CORE_BYTES = 512


@dataclass
class Topology:
    hosts: list[list[int]]  # group ranks; the first of each host speaks for it between hosts
    mailbox: Mailbox | None  # None where this rank is alone on its host


def discover(gloo: Any, global_ranks: list[int]) -> Topology:
    rank, size = gloo.rank(), gloo.size()
    alone = Topology([[peer] for peer in range(size)], None)
    if size == 1:
        return alone
    own, reason = None, ""
    try:
        _library.best_variant()
        own = Segment.create(segment_bytes(size))
    except OSError as error:
        reason = f"rank {global_ranks[rank]} could not get shared memory: {error.strerror}"
    except DsAccelError as error:  # the others must not be left waiting for us
        _exchange(gloo, _padded(f"!rank {global_ranks[rank]}: {error}"))
        raise
    reasons = [
        text.rstrip(b"\0").decode(errors="replace") for text in _exchange(gloo, _padded(reason))
    ]
    if own is None or any(reasons):
        reason = max(reasons, key=lambda text: (text.startswith("!"), bool(text)))
        if reason.startswith("!"):
            raise DsAccelError(reason[1:])
        if rank == 0:
            warnings.warn(f"ds_shm is using gloo, because {reason}", FallbackWarning, stacklevel=2)
        return alone

    packed = _exchange(gloo, b"".join(number.to_bytes(8) for number in own.address))
    addresses = [Address(*(int.from_bytes(p[i : i + 8]) for i in (0, 8, 16))) for p in packed]
    seen = [
        own if peer == rank else Segment.open(addresses[peer], own.size) for peer in range(size)
    ]
    sight = _exchange(gloo, bytes(segment is not None for segment in seen))
    allowed = sum(1 << core % (8 * _CORE_BYTES) for core in os.sched_getaffinity(0))
    masks = _exchange(gloo, allowed.to_bytes(_CORE_BYTES))

    hosts = group_by_sight(sight)
    local = next(host for host in hosts if rank in host)
    if len(local) == 1:
        return Topology(hosts, None)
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


def _padded(text: str) -> bytes:
    return text.encode()[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0")


def _exchange(gloo: Any, data: bytes) -> list[bytes]:
    mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(gloo.size())]
    gloo.allgather([everyone], [mine]).wait()
    return [bytes(tensor.tolist()) for tensor in everyone]
