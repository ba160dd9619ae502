"""Tensor parallelism: each rank keeps some heads and part of each MLP."""

from __future__ import annotations

import atexit
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import ds_accel
from ds_accel import DsAccelError, distributed
from ds_infer._families import Family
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
        extremes = torch.stack([mine, -mine])
        distributed.inference_all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum(0).any():
            raise DsAccelError(
                "the ranks were given different inputs; all must make the same calls"
            )


def whole(base: Any, family: Family) -> Share:
    config = base.config
    inner = 4 * config.hidden_size if family.is_bloom else config.n_inner or 4 * config.hidden_size
    return Share(slice(0, config.num_attention_heads), slice(0, inner))


def plan(
    base: Any, everything: Share, dtype: torch.dtype, group: dist.ProcessGroup | None
) -> Share:
    """This rank's share, once all ranks are known to hold the same model."""
    if not dist.is_initialized():
        distributed.init_process_group()
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    everyone: list[Any] = [None] * size
    dist.all_gather_object(everyone, (everything, dtype, fingerprint(base)), group)
    if any(theirs != everyone[0] for theirs in everyone):
        raise ValueError("the ranks hold different models; load, or seed, the same one on each")
    if size > min(everything.heads.stop, everything.inner.stop):
        raise ValueError(f"{size} ranks cannot share {everything.heads.stop} heads")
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


class GenerateInStep:
    """`generate`, with every rank drawing the first rank's random numbers."""

    def __init__(self, model: Any, share: Share) -> None:
        self._model, self._share = model, share

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        own = _random_state()
        shared = list(own)
        dist.broadcast_object_list(shared, group=self._share.group, group_src=0)
        _set_random_state(shared)
        try:
            return type(self._model).generate(self._model, *arguments, **options)
        finally:
            if self._share.rank:
                _set_random_state(own)


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), ds_accel.get_accelerator().get_rng_state()]


def _set_random_state(states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    ds_accel.get_accelerator().set_rng_state(states[1])


def refuse_saving(*arguments: object, **options: object) -> None:
    raise DsAccelError("this rank holds only a part of the model; save it before accelerate()")
