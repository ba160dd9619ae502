"""Tensor parallelism: agreeing on a model, and keeping its ranks in step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import StoppingCriteriaList

import ds_accel
from ds_accel import DsAccelError, distributed
from ds_accel.methods import Method
from ds_infer import _internals
from ds_infer._share import Share
from ds_models.family import head_shape


def plan(config: Any, facts: Sequence[str], group: dist.ProcessGroup | None = None) -> Share:
    """This rank's share, once all ranks are known to agree on the model's shape and on `facts`."""
    distributed.ensure_process_group()
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    heads, *_ = shape = head_shape(config)
    try:
        distributed.require_agreement([f"heads {shape}", *facts], group)
    except ValueError as error:
        advice = "the ranks hold different models; load, or seed, the same one on each"
        raise ValueError(f"{advice} ({error})") from None
    if size > (heads := min(heads, getattr(config, "linear_num_value_heads", heads))):
        raise ValueError(f"{size} ranks cannot share {heads} heads")
    for name, inner_size in vars(config).items():
        if name.endswith(("intermediate_size", "n_inner")) and size > (inner_size or size):
            raise ValueError(f"{size} ranks cannot share an MLP of {inner_size}")
    return Share(rank, size, group)


def fingerprint(model: nn.Module) -> list[str]:
    """A few values of each parameter: enough to tell one model from another."""
    corners = {name: p.detach()[(slice(4),) * p.ndim] for name, p in model.named_parameters()}
    return [
        f"{name} with checksum {math.fsum(corner.float().nan_to_num(0, 0, 0).flatten().tolist())}"
        for name, corner in corners.items()
    ]


class CriteriaInStep(Method):
    """Takes the place of `_get_stopping_criteria`, which `generate` calls once, before it samples.

    The ranks take on the first one's random state, and stop as soon as any wants to.
    """

    def __init__(self, model: Any, share: Share) -> None:
        super().__init__(model)
        self._group = share.group

    def __call__(self, *arguments: Any, **options: Any) -> StoppingCriteriaList:
        accelerator, model = ds_accel.get_accelerator(), self.module
        states = [torch.get_rng_state(), accelerator.get_rng_state()]
        dist.broadcast_object_list(states, group=self._group, group_src=0)
        torch.set_rng_state(states[0])
        accelerator.set_rng_state(states[1])
        stock = getattr(type(model), _internals.STOPPING_CRITERIA)
        criteria = _SharedCriteria(stock(model, *arguments, **options))
        criteria.group = self._group
        return criteria


class _SharedCriteria(StoppingCriteriaList):
    group: dist.ProcessGroup | None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        done = super().__call__(*arguments, **options).int()
        distributed.inference_all_reduce(done, dist.ReduceOp.MAX, self.group)
        return done.bool()


def refuse_saving(*arguments: object, **options: object) -> None:
    raise DsAccelError("this rank holds only a part of the model; save it before accelerate()")
