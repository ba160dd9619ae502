"""Stepping DTensors as their local shards, and adding up a norm that is spread over ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel.tensors import local_shard, widest_float

Spread = tuple[Any, ...]
"""The process groups over which a parameter is sharded."""


def any_dtensor(params: Iterable[Tensor]) -> bool:
    # None can exist until someone has imported the module, which is slow.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and kind in map(type, params)


def local_gradient(grad: Any, param: Any) -> Any:
    if any_dtensor([grad]) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local_shard(grad)


def check_placements(param: Any) -> None:
    if any_dtensor([param]) and any(placement.is_partial() for placement in param.placements):
        raise ValueError("a parameter with a Partial placement has no values to update")


def spread_of(param: Any) -> Spread:
    if not any_dtensor([param]):
        return ()
    dims = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
    return tuple(map(param.device_mesh.get_group, dims))


def _widest(part: Tensor, device: torch.device) -> Tensor:
    """Ranks may run different kernels, so they agree on this dtype. Only one end may have it."""
    dtype = widest_float(device)
    return part.to(device).to(dtype) if dtype == torch.float64 else part.to(dtype).to(device)


def add_up(parts: Sequence[Tensor]) -> Tensor:
    if not parts:
        return torch.zeros((), dtype=torch.float64, device="cpu")
    total = parts[0]
    for part in parts[1:]:
        total = total + (part if part.device == total.device else _widest(part, total.device))
    return total


def add_up_over_ranks(
    squares: Sequence[tuple[Spread, Tensor]],
    spreads: Mapping[Spread, torch.device],
    partition: tuple[Any, torch.device] | None,
) -> Tensor:
    """Every rank makes the same collectives here, even one whose shards are all empty."""
    parts = []
    for spread, device in spreads.items():
        own = [part for where, part in squares if where == spread]
        if own or spread:
            parts.append(add_up(own))
        for process_group in spread:
            parts[-1] = _widest(parts[-1], device)
            dist.all_reduce(parts[-1], group=process_group)
    total = add_up(parts)
    if partition is not None:
        process_group, device = partition
        total = _widest(total, device)
        dist.all_reduce(total, group=process_group)
    return total
