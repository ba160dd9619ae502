"""Tensor parallelism: sharding a model, and keeping its ranks in step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import StoppingCriteriaList

import ds_accel
from ds_accel import DsAccelError, distributed
from ds_accel.methods import Method
from ds_infer import _internals
from ds_infer._share import Share
from ds_models.family import Family, head_shape
from ds_models.formats.modules import as_rows, set_rows


def plan(
    config: Any, family: Family, facts: Sequence[str], group: dist.ProcessGroup | None = None
) -> Share:
    """This rank's share, once all ranks are known to agree on the model's shape and on `facts`."""
    distributed.ensure_process_group()
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    heads, kv_heads, _ = shape = head_shape(config)
    try:
        distributed.require_agreement([f"heads {shape}", *facts], group)
    except ValueError as error:
        advice = "the ranks hold different models; load, or seed, the same one on each"
        raise ValueError(f"{advice} ({error})") from None
    if size > heads:
        raise ValueError(f"{size} ranks cannot share {heads} heads")
    for inner_size in (sizer(config) for sizer in (family.inner_size, family.expert_size) if sizer):
        if size > inner_size:
            raise ValueError(f"{size} ranks cannot share an MLP of {inner_size}")
    return Share.of_rank(heads, kv_heads, rank, size, group)


def fingerprint(model: nn.Module) -> list[str]:
    """A few values of each parameter: enough to tell one model from another."""
    corners = {name: p.detach()[(slice(4),) * p.ndim] for name, p in model.named_parameters()}
    return [
        f"{name} with checksum {math.fsum(corner.float().nan_to_num(0, 0, 0).flatten().tolist())}"
        for name, corner in corners.items()
    ]


def shard(layer: Any, config: Any, family: Family, share: Share) -> None:
    """Replaces each tensor with a copy of its part, so that the rest is freed."""
    heads, kv_heads, head_dim = head_shape(config)
    own, own_kv = share.own_heads(heads, kv_heads)
    query, key = _mask(heads, own, head_dim), _mask(kv_heads, own_kv, head_dim)
    qkv = [_mask(heads, own, 3 * head_dim)] if family.interleaved else [query, key, key]
    attention, mlp = getattr(layer, family.attention), layer.mlp
    first = 2 if family.qk_norms == "all heads" else 0  # such norms need every query and key
    _keep_outputs(attention, family.qkv[first:], qkv[first:])
    _keep_inputs(getattr(attention, family.o_proj), query)
    if family.expert_size is not None and hasattr(mlp, "experts"):
        inner_size, experts = family.expert_size(config), mlp.experts
        inner = _mask(inner_size, share.part(inner_size))
        experts.gate_up_proj.data = _kept(experts.gate_up_proj.data, 1, inner.repeat(2))
        experts.down_proj.data = _kept(experts.down_proj.data, 2, inner)
    else:
        inner_size = family.inner_size(config)
        inner = _mask(inner_size, share.part(inner_size))
        _keep_outputs(mlp, family.up, [inner] * (1 + family.gated))
        _keep_inputs(getattr(mlp, family.down), inner)


def _mask(count: int, own: slice, each: int = 1) -> Tensor:
    mask = torch.zeros(count, each, dtype=torch.bool, device="cpu")
    mask[own] = True
    return mask.flatten()


def _keep_outputs(parent: nn.Module, names: Sequence[str], masks: list[Tensor]) -> None:
    """With one name, that layer stacks them all."""
    for name, mask in zip(names, masks if len(names) > 1 else [torch.cat(masks)], strict=True):
        module = getattr(parent, name)
        set_rows(module, _kept(as_rows(module), 0, mask))
        if module.bias is not None:
            module.bias.data = _kept(module.bias.data, 0, mask)


def _keep_inputs(module: nn.Module, mask: Tensor) -> None:
    set_rows(module, _kept(as_rows(module), 1, mask))


def _kept(tensor: Tensor, dim: int, mask: Tensor) -> Tensor:
    return tensor.index_select(dim, mask.nonzero().flatten().to(tensor.device))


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
