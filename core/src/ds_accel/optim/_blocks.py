"""State with a value for each block of a rank's shard, in the form that a state dict holds.

As a plain tensor, a distributed checkpoint would take it for replicated and keep only one rank's.
So it is saved with the parameter's placements, and the shape (*pieces, blocks), where `pieces`
counts the shards along each of the parameter's dimensions.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_accel.optim._sharding import any_dtensor
from ds_accel.tensors import local_shard


def saved_shape(param: Any, block: int) -> tuple[int, ...]:
    """Each rank has room for the blocks of the largest shard."""
    if not any_dtensor([param]):
        return (-(-param.numel() // block),)
    pieces, largest = [1] * param.ndim, list(param.shape)
    for ranks, placement in zip(param.device_mesh.shape, param.placements, strict=True):
        if not placement.is_replicate():
            pieces[placement.dim] *= ranks
            largest[placement.dim] = -(-largest[placement.dim] // ranks)
    return (*pieces, -(-math.prod(largest) // block))


def for_saving(value: Tensor, param: Any, block: int) -> Tensor:
    if not any_dtensor([param]):
        return value
    shape = saved_shape(param, block)
    own = pad(value, (0, shape[-1] - len(value))).view(*[1] * param.ndim, shape[-1])
    stride = torch.empty(shape, device="meta").stride()
    result: Tensor = type(param).from_local(
        own, param.device_mesh, param.placements, shape=torch.Size(shape), stride=stride
    )
    return result


def from_saved(value: Any, param: Tensor, block: int, what: str) -> Any:
    if not any_dtensor([value]):
        return value
    if value.shape != saved_shape(param, block) or value.placements != param.placements:  # type: ignore[attr-defined]
        raise ValueError(f"{what} belongs to another sharding, or another world size")
    return local_shard(value).reshape(-1)[: -(-local_shard(param).numel() // block)]
