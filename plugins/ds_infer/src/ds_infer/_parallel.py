"""Tensor parallelism: each rank keeps some heads and part of each MLP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import StoppingCriteriaList

import ds_accel
from ds_accel import DsAccelError, distributed
from ds_infer import _internals
from ds_infer._families import Family
from ds_infer._method import Method
from ds_infer._weights import as_rows, blocks_of, fingerprint, set_rows


@dataclass(frozen=True)
class Share:
    """This rank's part of the model. With one rank it is the whole."""

    heads: slice
    inner: slice
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def part(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def join(self, partial: Tensor) -> None:
        if self.size > 1:
            distributed.inference_all_reduce(partial, group=self.group)

    def require_same_input(self, embedded: Tensor, positions: Tensor) -> None:
        """Or the ranks would add up parts of different results."""
        if self.size == 1:
            return
        samples = (
            embedded[..., :8].float().nan_to_num().mul(4096).long().flatten(),
            positions.flatten(),
        )
        sums = [(s * torch.arange(1, len(s) + 1, device=s.device)).sum() for s in samples]
        mine = torch.cat(
            [torch.stack(sums), sums[0].new_tensor([*embedded.shape, *positions.shape])]
        )
        lowest, highest = distributed.extremes(mine, self.group)
        if lowest != highest:
            raise DsAccelError(
                "the ranks were given different inputs; all must make the same calls"
            )


def whole(base: Any, family: Family) -> Share:
    config = base.config
    inner = 4 * config.hidden_size if family.is_bloom else config.n_inner or 4 * config.hidden_size
    return Share(slice(0, config.num_attention_heads), slice(0, inner))


def plan(
    model: Any, everything: Share, dtype: torch.dtype, group: dist.ProcessGroup | None
) -> Share:
    """This rank's share, once all ranks are known to hold the same model."""
    distributed.ensure_process_group()
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    try:
        distributed.require_agreement([str(everything), str(dtype), *fingerprint(model)], group)
    except ValueError as error:
        advice = "the ranks hold different models; load, or seed, the same one on each"
        raise ValueError(f"{advice} ({error})") from None
    if size > min(everything.heads.stop, everything.inner.stop):
        raise ValueError(f"{size} ranks cannot share {everything.heads.stop} heads")
    blocks = model.base_model.h
    if size > 1 and len(list(blocks.parameters())) < len(blocks.state_dict()):
        raise ValueError("the model's blocks share parameters, so they cannot be sharded")
    part = Share(everything.heads, everything.inner, rank, size).part
    return Share(part(everything.heads.stop), part(everything.inner.stop), rank, size, group)


def shard(base: Any, family: Family, share: Share) -> None:
    """Replaces each tensor with a copy of its part, so that the rest is freed."""
    heads = base.config.num_attention_heads

    def own_qkv(tensor: Tensor) -> Tensor:
        by_head = tensor.unflatten(0, (1 if family.is_bloom else 3, heads, -1))
        return _copy(by_head[:, share.heads]).flatten(0, 2)

    for block in blocks_of(base, family):
        set_rows(block.qkv, own_qkv(as_rows(block.qkv)))
        block.qkv.bias.data = own_qkv(block.qkv.bias.data)
        by_head = as_rows(block.projection).unflatten(1, (heads, -1))
        set_rows(block.projection, _copy(by_head[:, share.heads]).flatten(1))
        set_rows(block.up, _copy(as_rows(block.up)[share.inner]))
        block.up.bias.data = _copy(block.up.bias.data[share.inner])
        set_rows(block.down, _copy(as_rows(block.down)[:, share.inner]))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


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
