"""Stepping DTensors as their local shards, and adding up a norm that is spread over ranks."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel.ops._adam_contract import AdamTensors
from ds_accel.ops._adam_plan import Launch
from ds_accel.ops._adam_step import PlannedGroup, add_up


def dtensor_type() -> Any:
    """None until someone has imported it, which is slow, and before which none can exist."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def shards_of(tensors: AdamTensors) -> AdamTensors:
    if dtensor_type() not in map(type, tensors.params):
        return tensors
    grads = list(map(_placed_like, tensors.grads, tensors.params))
    return AdamTensors._make(list(map(local, column)) for column in tensors._replace(grads=grads))


def spread_of(param: Tensor) -> tuple[Any, ...]:
    """The process groups over which a parameter is sharded."""
    if type(param) is not dtensor_type():
        return ()
    sharded: Any = param
    if any(placement.is_partial() for placement in sharded.placements):
        raise ValueError("a parameter with a Partial placement has no values to update")
    dims = [dim for dim, place in enumerate(sharded.placements) if not place.is_replicate()]
    return tuple(map(sharded.device_mesh.get_group, dims))


def global_sum_squares(
    groups: Sequence[PlannedGroup], partition: Any, launches: Sequence[Launch]
) -> Tensor:
    """Every rank makes the same collectives here, even one whose shards are all empty."""
    devices = {tag: device for group in groups for tag, device in group.plan.tags.items()}
    parts = []
    for spread, device in devices.items():
        part = add_up([x.kernel.sum_squares(x.batch) for x in launches if x.tag == spread])
        for process_group in spread:
            part = part.to(device)
            dist.all_reduce(part, group=process_group)
        parts.append(part)
    total = add_up(parts)
    if partition is not None:
        process_group, device = partition
        total = total.to(device, torch.float64)
        dist.all_reduce(total, group=process_group)
    return total


def _placed_like(grad: Any, param: Any) -> Any:
    if type(grad) is dtensor_type() and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad
