"""Cutting a layer down to one rank's share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ds_infer._share import Share
from ds_models.family import Family, head_shape, member
from ds_models.formats.modules import as_rows, set_rows
from ds_models.parts import DeltaRule, ShortConv


def shard(layer: Any, config: Any, family: Family, share: Share) -> None:
    """Replaces each tensor with a copy of its part, so that the rest is freed."""
    parts = family.recurrent
    if parts is None or (mixer := member(layer, parts.name)) is None:
        _shard_attention(getattr(layer, family.attention), config, family, share)
    elif isinstance(parts, DeltaRule):
        _shard_delta_rule(mixer, parts, share)
    else:
        _shard_short_conv(mixer, parts, share)
    mlp = getattr(layer, family.mlp)
    if family.experts and (experts := member(layer, family.experts.experts)) is not None:
        inner = _part(experts.down_proj.shape[2], share)
        experts.gate_up_proj.data = _kept(experts.gate_up_proj.data, 1, inner.repeat(2))
        experts.down_proj.data = _kept(experts.down_proj.data, 2, inner)
        mlp = member(layer, family.experts.shared)
    if mlp is not None:
        inner = _part(as_rows(getattr(mlp, family.down)).shape[1], share)
        _keep_outputs(mlp, family.up, [inner] * (1 + family.gated))
        _keep_inputs(getattr(mlp, family.down), inner)


def _shard_attention(attention: Any, config: Any, family: Family, share: Share) -> None:
    heads, kv_heads, head_dim = head_shape(config, attention.layer_idx if family.by_layer else 0)
    own, own_kv = share.own_heads(heads, kv_heads)
    query, key = _mask(heads, own, head_dim), _mask(kv_heads, own_kv, head_dim)
    qkv = [_mask(heads, own, 3 * head_dim)] if family.interleaved else [query, key, key]
    if family.attention_gate == family.qkv[0]:
        qkv[0] = _mask(heads, own, 2 * head_dim)
    elif family.attention_gate:
        _keep_outputs(attention, [family.attention_gate], [_mask(heads, own)])
    first = 2 if family.qk_norms == "all heads" else 0  # such norms need every query and key
    _keep_outputs(attention, family.qkv[first:], qkv[first:])
    _keep_inputs(getattr(attention, family.o_proj), query)


def _shard_delta_rule(mixer: Any, parts: DeltaRule, share: Share) -> None:
    own, own_keys = share.own_heads(mixer.num_v_heads, mixer.num_k_heads)
    key = _mask(mixer.num_k_heads, own_keys, mixer.head_k_dim)
    heads, value = _mask(mixer.num_v_heads, own), _mask(mixer.num_v_heads, own, mixer.head_v_dim)
    qkv = torch.cat([key, key, value])
    _keep_outputs(
        mixer, [parts.qkv, parts.gate, parts.decay, parts.beta], [qkv, value, heads, heads]
    )
    _keep_entries([mixer.A_log, mixer.dt_bias], heads)
    _keep_entries([*getattr(mixer, parts.conv).parameters()], qkv)
    _keep_inputs(getattr(mixer, parts.out_proj), value)


def _shard_short_conv(mixer: Any, parts: ShortConv, share: Share) -> None:
    conv = getattr(mixer, parts.conv)
    channels = _part(len(conv.weight), share)
    _keep_outputs(mixer, [parts.in_proj], [channels] * 3)
    _keep_entries([*conv.parameters()], channels)
    _keep_inputs(getattr(mixer, parts.out_proj), channels)


def _part(count: int, share: Share) -> Tensor:
    return _mask(count, share.part(count))


def _mask(count: int, own: slice, each: int = 1) -> Tensor:
    mask = torch.zeros(count, each, dtype=torch.bool, device="cpu")
    mask[own] = True
    return mask.flatten()


def _keep_outputs(parent: nn.Module, names: Sequence[str], masks: list[Tensor]) -> None:
    """With one name, that layer stacks them all. A layer that is absent is passed over."""
    for name, mask in zip(names, masks if len(names) > 1 else [torch.cat(masks)], strict=True):
        if (module := member(parent, name)) is not None:
            set_rows(module, _kept(as_rows(module), 0, mask))
            _keep_entries([module.bias] * (module.bias is not None), mask)


def _keep_inputs(module: nn.Module, mask: Tensor) -> None:
    set_rows(module, _kept(as_rows(module), 1, mask))


def _keep_entries(params: list[Tensor], mask: Tensor) -> None:
    for param in params:
        param.data = _kept(param.data, 0, mask)


def _kept(tensor: Tensor, dim: int, mask: Tensor) -> Tensor:
    return tensor.index_select(dim, mask.nonzero().flatten().to(tensor.device))
