"""Reading the part of a layer that mixes tokens: attention, or something recurrent."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from ds_infer._decoder import Attention, Convolution, DeltaRule, Linear, RotaryKind, ShortConv
from ds_infer._reading.members import Members
from ds_models import parts
from ds_models.family import head_shape, member
from ds_models.ops.cached_attention import MAX_HEAD_DIM
from ds_models.ops.convolution import MAX_WIDTH
from ds_models.ops.delta_rule import MAX_KEY_DIM


def attention(
    read: Members,
    module: nn.Module,
    index: int,
    layer_type: str,
    window: int,
    rotary_kinds: list[RotaryKind],
) -> Attention:
    """Its kind of rotation is added to `rotary_kinds`, if it is new."""
    family, (all_heads, all_kv_heads, head_dim) = read.family, head_shape(read.base.config, index)
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim may be {MAX_HEAD_DIM} at most, not {head_dim}")
    for name, computed in {"is_causal": True, "beta": 1.0}.items():
        if hasattr(module, name) and (value := read.settings.read(module, name)) != computed:
            raise ValueError(f"{read.names[module]}.{name}={value} is not supported")
    own = read.share.own_heads(all_heads, all_kv_heads)
    heads, kv_heads = (part.stop - part.start for part in own)
    source = family.key_sources(read.base.config)[index]
    sizes = [heads * head_dim, *[kv_heads * head_dim] * 2]
    o_proj = read.linear(module, family.o_proj, read.hidden_size, sizes[0])

    head_norms, projection_norms = [], []
    if family.qk_norms == "each head":
        names = [*family.qk_norm_names, *filter(None, [family.value_norm])]
        head_norms = [read.norm(module, n, head_dim) for n in names[: 3 if source == index else 1]]
        if len({norm.eps for norm in head_norms}) > 1:
            raise ValueError(f"{read.names[module]}'s {' and '.join(names)} differ in eps")
    elif family.qk_norms == "all heads":
        sizes[:2] = all_heads * head_dim, all_kv_heads * head_dim
        pairs = zip(family.qk_norm_names, sizes, strict=False)
        projection_norms = [read.norm(module, name, size) for name, size in pairs]

    gate: Linear | None = None
    gate_follows_query = family.attention_gate == family.qkv[0]
    sizes[0] *= 1 + gate_follows_query
    count = 1 if source != index else 2 if member(module, family.qkv[-1]) is None else 3
    stacks = [sum(sizes)] if family.interleaved else sizes[:count]
    projs = read.stacked(module, family.qkv[:count], stacks)
    if gate_follows_query:
        gate = projs[0]
    elif family.attention_gate and member(module, family.attention_gate) is not None:
        gate = read.linear(module, family.attention_gate, heads)

    kind = None
    rotates = family.rotates is None or read.settings.read(module, family.rotates)
    if family.positions.startswith("rotary") and rotates:
        kind = RotaryKind(() if family.positions == "rotary" else (layer_type,), head_dim)
        rotary_kinds += [kind] * (kind not in rotary_kinds)
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        first_heads=(own[0].start, own[1].start),
        qkv_projs=projs,
        lender=None if source == index else source,
        head_norms=head_norms,
        projection_norms=projection_norms,
        scale=float(read.settings.read(module, family.scale)),
        window=window,
        rotary_kind=None if kind is None else rotary_kinds.index(kind),
        gate=gate,
        o_proj=o_proj,
    )


def short_conv(read: Members, module: nn.Module, names: parts.ShortConv) -> ShortConv:
    channels = read.share.own_count(read.hidden_size)
    return ShortConv(
        read.linears(module, names.in_proj, [channels] * 3),
        _convolution(read, read.child(module, names.conv), channels),
        read.linear(module, names.out_proj, read.hidden_size, channels),
    )


def delta_rule(read: Members, module: nn.Module, names: parts.DeltaRule) -> DeltaRule:
    sizes = ("num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim")
    all_heads, all_key_heads, key_dim, value_dim = (read.settings.read(module, n) for n in sizes)
    if key_dim > MAX_KEY_DIM:
        raise ValueError(f"linear_key_head_dim may be {MAX_KEY_DIM} at most, not {key_dim}")
    for owner in (module, read.child(module, names.norm)):
        if (activation := read.settings.read(owner, "activation")) not in ("silu", "swish"):
            raise ValueError(f"{read.names[owner]}.activation={activation!r} is not supported")
    heads, key_heads = (s.stop - s.start for s in read.share.own_heads(all_heads, all_key_heads))
    values = heads * value_dim
    channels = 2 * key_heads * key_dim + values
    projections = names.qkv, names.gate, names.decay, names.beta
    return DeltaRule(
        in_projs=read.stacked(module, projections, [channels, values, heads, heads]),
        conv=_convolution(read, read.child(module, names.conv), channels),
        a_log=read.tensor(module, "A_log", heads),
        dt_bias=read.tensor(module, "dt_bias", heads),
        key_heads=key_heads,
        key_dim=key_dim,
        norm=replace(read.norm(module, names.norm, value_dim, "Gated"), offset=0.0),
        o_proj=read.linear(module, names.out_proj, read.hidden_size, values),
    )


def _convolution(read: Members, module: nn.Module, channels: int) -> Convolution:
    if type(module) is not nn.Conv1d:
        raise read.skipped(module)
    if (width := module.weight.shape[-1]) > MAX_WIDTH:
        raise ValueError(f"a convolution may be {MAX_WIDTH} tokens wide at most, not {width}")
    bias = None if module.bias is None else read.tensor(module, "bias", channels)
    return Convolution(read.tensor(module, "weight", channels, 1, width).squeeze(1), bias)
