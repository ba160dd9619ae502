"""Reading a transformers model into a `Decoder`, and checking each part on the way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ds_infer import _stock
from ds_infer._decoder import Attention, Block, Decoder, LayerEmbedding, Recurrent, RotaryKind
from ds_infer._positions import alibi_slopes
from ds_infer._reading import mixers, mlps
from ds_infer._reading.members import Members
from ds_infer._share import Share
from ds_infer._watch import Watch
from ds_models import stock
from ds_models.family import Family, member
from ds_models.parts import DeltaRule


def check(base: Any, family: Family, share: Share) -> None:
    """Raises for a model that `read` would refuse, and changes nothing."""
    _decoder(Members(base, family, share, lays_out=False))


def read(base: Any, family: Family, share: Share) -> tuple[Decoder, Watch]:
    """After `check`. Parameters that do not lie as the kernels need are given new memory."""
    members = Members(base, family, share, lays_out=True)
    return _decoder(members), Watch(base, members.names, members.settings)


def _decoder(read: Members) -> Decoder:
    base, family = read.base, read.family
    _stock.check_config(base.config, family, read.settings)
    _stock.check_global_hooks()
    for name in stock.patched_helpers(family.home):
        raise ValueError(f"{name} has been patched, and fused kernels would skip it")
    for module, name in read.names.items():
        _stock.check_module(name, module, family)
    _stock.check_parameters(base)
    layers, count = read.child(base, family.layers), read.setting("num_hidden_layers")
    if len(layers) != count:
        raise ValueError(f"the model has {len(layers)} layers, not {count}")
    multipliers = {_multiplier(read, layer, family.residual_multiplier) for layer in layers}
    if len(multipliers) > 1 or not min(multipliers) > 0:
        raise ValueError(f"{family.residual_multiplier} must be one positive number")
    read.residual_multiplier = multipliers.pop()

    layer_embedding, rotary_kinds, blocks = _layer_embedding(read, count), list[RotaryKind](), []
    for index, (layer, kind) in enumerate(zip(layers, _layer_types(read, count), strict=True)):
        mixer = _mixer(read, layer, index, kind, rotary_kinds)
        blocks.append(_block(read, layer, mixer, layer_embedding))
    final_norm, slopes = read.residual_norm(base, family.final_norm), None
    if final_norm is None:
        raise read.skipped(read.child(base, family.final_norm))
    embedding_norm = read.optional_norm(base, family.embedding_norm)
    read.require_the_rest_idle()
    if family.positions == "alibi":
        heads = base.config.num_attention_heads
        series = alibi_slopes(heads)[read.share.own_heads(heads, heads)[0]]
        slopes = torch.tensor(series, dtype=torch.float32, device=final_norm.weight.device)
    return Decoder(
        embedding_norm,
        layer_embedding,
        blocks,
        final_norm,
        embedding_multiplier=_multiplier(read, base, family.embedding_multiplier),
        residual_multiplier=read.residual_multiplier,
        hidden_size=read.hidden_size,
        rotary_kinds=rotary_kinds,
        alibi_slopes=slopes,
        dtype=final_norm.weight.dtype,
        device=final_norm.weight.device,
    )


def _multiplier(read: Members, module: nn.Module, name: str | None) -> float:
    return 1.0 if name is None else float(read.settings.read(module, name))


def _layer_types(read: Members, count: int) -> list[str]:
    family, known = read.family, {"full_attention"}
    if family.windows == "by layer type":
        known.add("sliding_attention")
    if family.recurrent:
        known.add(family.recurrent.layer_type)
    if len(known) == 1:
        return [""] * count
    types: list[str] = read.setting("layer_types")[:count]
    if len(types) < count or set(types) - known:
        raise ValueError(f"layer_types={types} is not supported for {count} layers")
    return types


def _window(read: Members, layer_type: str) -> int:
    if read.family.windows == "never" or layer_type == "full_attention":
        return 0
    window = read.setting("sliding_window")
    if (layer_type or window is not None) and not (isinstance(window, int) and 0 < window < 2**31):
        raise ValueError(f"sliding_window={window} is not supported")
    return window or 0


def _layer_embedding(read: Members, count: int) -> LayerEmbedding | None:
    base, names = read.base, read.family.layer_inputs
    if names is None or member(base, names.embedding) is None:
        return None
    size = read.shape(read.child(base, names.projection))[0] // count
    norm = read.norm(base, names.projection_norm, size)
    # The norm undoes the projection's scale, which only `eps` would notice.
    norm = replace(norm, eps=norm.eps / _multiplier(read, base, names.projection_scale) ** 2)
    projection = read.linear(base, names.projection, count * size)
    return LayerEmbedding(projection, norm, _multiplier(read, base, names.scale))


def _mixer(
    read: Members, layer: nn.Module, index: int, layer_type: str, rotary_kinds: list[RotaryKind]
) -> Attention | Recurrent:
    names = read.family.recurrent
    if names is None or layer_type != names.layer_type:
        module, window = read.child(layer, read.family.attention), _window(read, layer_type)
        return mixers.attention(read, module, index, layer_type, window, rotary_kinds)
    if isinstance(names, DeltaRule):
        return mixers.delta_rule(read, read.child(layer, names.name), names)
    return mixers.short_conv(read, read.child(layer, names.name), names)


def _block(
    read: Members, layer: nn.Module, mixer: Attention | Recurrent, embedding: LayerEmbedding | None
) -> Block:
    family, layer_input = read.family, None
    experts = family.experts if family.experts and member(layer, family.experts.experts) else None
    is_normed = family.positions == "alibi" and read.settings.read(
        layer, "apply_residual_connection_post_layernorm"
    )
    if embedding and family.layer_inputs:
        layer_input = mlps.layer_input(read, layer, family.layer_inputs, len(embedding.norm.weight))
    return Block(
        read.residual_norm(layer, family.attention_norm),
        mixer,
        read.optional_norm(layer, family.attention_output_norm),
        read.residual_norm(layer, family.mlp_norm),
        mlps.mixture(read, layer, experts)
        if experts
        else mlps.mlp(read, read.child(layer, family.mlp)),
        read.optional_norm(layer, family.mlp_output_norm),
        residual_is_normed=bool(is_normed),
        layer_input=layer_input,
        multiplier=member(layer, family.layer_multiplier),
    )
