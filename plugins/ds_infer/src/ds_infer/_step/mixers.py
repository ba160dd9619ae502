"""The calls of attention, and of the recurrent layers that take its place."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_infer._decoder import Attention, DeltaRule, Recurrent, ShortConv
from ds_infer._kernels import Call
from ds_infer._step.caches import Pages, States
from ds_infer._step.workspace import Workspace

_QKV = ("query", "key", "value")


def attend(
    work: Workspace, attention: Attention, pages: Pages, scales_queries: bool
) -> Iterator[Call]:
    size, by_head = attention.heads * attention.head_dim, (-1, attention.heads, attention.head_dim)
    given, gate = yield from _projections(work, attention)
    if (kind := attention.rotary_kind) is not None:
        given |= {"rotary_dim": work.rotations[kind].shape[2], "rotation": work.rotations[kind]}
    for name, norm in zip(_QKV, attention.head_norms, strict=False):
        given |= {f"{name}_weight": norm.weight, "eps": norm.eps, "offset": norm.offset}
    query, mixed = work.buffer("query", size), work.buffer("q", size)  # whose projection is spent
    cache, layout = {"keys": pages.keys, "values": pages.values}, pages.layout._asdict()
    given |= {"slots": layout.pop("slots"), "out": query.view(by_head)}
    yield work.bind("rotate_and_store", **given, **cache)
    if scales_queries:
        yield partial(query.mul_, work.query_scales)
    yield work.bind(
        "paged_attention",
        query=query.view(by_head),
        **cache,
        **layout,
        scale=attention.scale,
        window=attention.window,
        slopes=work.decoder.alibi_slopes,
        out=mixed.view(by_head),
    )
    if gate is not None:
        heads = work.rows * attention.heads
        yield work.bind("sigmoid_gate", x=mixed.view(heads, -1), gate=gate.view(heads, -1))
    yield from work.multiply(mixed, attention.o_proj, work.change)


def _projections(
    work: Workspace, attention: Attention
) -> Generator[Call, None, tuple[dict[str, Any], Tensor | None]]:
    """Gives them as `rotate_and_store` takes them, and the gate."""
    projs, head_dim, gate = attention.qkv_projs, attention.head_dim, None
    outputs = [work.buffer(name, proj.outputs) for name, proj in zip("qkv", projs, strict=False)]
    biases = [proj.bias for proj in projs]
    for proj, output in zip(projs, outputs, strict=True):
        yield from work.multiply(work.normed, proj, output)
    if attention.gate is projs[0]:
        yield from work.normalize(None, outputs[0], biases[0])
        pairs = outputs[0].view(work.rows, attention.heads, 2, head_dim).unbind(2)
        outputs[0], gate = (work.buffer(name, attention.heads * head_dim) for name in ("q", "gate"))
        biases[0] = None
        for target, source in zip((outputs[0], gate), pairs, strict=True):
            yield partial(target.view(source.shape).copy_, source)
    elif attention.gate is not None:
        gate = yield from work.project(work.normed, attention.gate, "gate")
    for index, norm in enumerate(attention.projection_norms):
        whole, size = outputs[index], (attention.heads, attention.kv_heads)[index] * head_dim
        yield from work.normalize(norm, whole, biases[index])
        outputs[index], biases[index] = work.buffer("qk"[index], size), None
        if size != whole.shape[1]:
            first = attention.first_heads[index] * head_dim
            yield partial(outputs[index].copy_, whole[:, first : first + size])
    borrows = attention.lender is not None
    parts = 3 if len(projs) == 1 and not borrows else 1
    given: dict[str, Any] = {"parts": parts}
    for index, name in enumerate(_QKV[: 1 if borrows else 3]):
        output, bias = outputs[min(index, len(projs) - 1)], biases[min(index, len(projs) - 1)]
        given[name] = output.view(work.rows, -1, parts * head_dim)
        given[f"{name}_bias"] = None if bias is None else bias.view(-1, parts * head_dim)
    return given, gate


def recur(work: Workspace, mixer: Recurrent, states: States) -> Iterator[Call]:
    x, out, projected = work.normed, work.change, []
    if states.order is not None:
        x = out = work.buffer("ordered", work.decoder.hidden_size)
        yield partial(torch.index_select, work.normed, 0, states.order, out=x)
    for index, proj in enumerate(mixer.in_projs):
        projected.append((yield from work.project(x, proj, f"in {index}")))
    if isinstance(mixer, DeltaRule):
        mixed = yield from _delta_rule(work, mixer, states, *projected)
    else:
        mixed = yield from _short_conv(work, mixer, states, *projected)
    yield from work.multiply(mixed, mixer.o_proj, out)
    if states.order is not None:
        yield partial(work.change.index_copy_, 0, states.order, out)


def _convolve(
    work: Workspace, mixer: Recurrent, states: States, x: Tensor, activated: bool
) -> Generator[Call, None, Tensor]:
    out, given = work.buffer("convolved", x.shape[1]), states.sequences._asdict()
    given |= {"weight": mixer.conv.weight, "bias": mixer.conv.bias, "states": states.pools[0]}
    yield work.bind("causal_conv", x=x, activated=activated, **given, out=out)
    return out


def _short_conv(
    work: Workspace, mixer: ShortConv, states: States, before: Tensor, after: Tensor, x: Tensor
) -> Generator[Call, None, Tensor]:
    yield partial(x.mul_, before)
    mixed = yield from _convolve(work, mixer, states, x, activated=False)
    yield partial(mixed.mul_, after)
    return mixed


def _delta_rule(
    work: Workspace,
    rule: DeltaRule,
    states: States,
    qkv: Tensor,
    gate: Tensor,
    a: Tensor,
    b: Tensor,
) -> Generator[Call, None, Tensor]:
    qkv = yield from _convolve(work, rule, states, qkv, activated=True)
    size, value_dim = gate.shape[1], len(rule.norm.weight)
    wide, normed, gated = work.wide("wide", size), work.buffer("up", size), work.buffer("q", size)
    yield work.bind(
        "gated_delta_rule",
        **{"qkv": qkv, "a": a, "b": b, "a_log": rule.a_log, "dt_bias": rule.dt_bias},
        **{"key_heads": rule.key_heads, "key_dim": rule.key_dim, "value_dim": value_dim},
        **states.sequences._asdict(),
        states=states.pools[1],
        out=wide.view(work.rows, -1, value_dim),
    )
    yield work.rms_norm(rule.norm, wide, normed)
    yield work.bind("gated_activation", gate=gate, up=normed, out=gated)
    return gated
