"""Writing to a preallocated cache, and attending over it.

The count of earlier tokens is a tensor, so one bound call or captured graph serves every token.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_infer._ops.rowwise import biased, rms_normed

MAX_HEAD_DIM = 1024  # kernels keep a head on the stack, or in registers
_QUERIES = 256  # at a time, which bounds the scores' memory and skips most of what is masked


def _rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor,
    dropped: int,
    rotary_dim: int,
    rotation: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
    parts: int,
    out: Tensor,
) -> None:
    """Finish the projections: the queries go to `out`, and the keys and values to the cache.

    Each head gets its bias. A query or key then gets its RMSNorm, which scales by `offset +
    weight`, and its first `rotary_dim` elements are rotated, half against half, by the cosines and
    sines in `rotation`. A step whose tensor is absent is skipped.

    `past` tokens came before, and the cache has dropped the first `dropped` of them, so writing
    starts at slot `past - dropped`. If the tokens do not fit there, the cache is left alone and
    `out` is NaN. With `parts=3`, each input holds a query, a key and a value for every head, as
    BLOOM's projection does, and only its own third is read.
    """
    (_, tokens, _, head_dim), slot = out.shape, int(past) - dropped
    if not 0 <= slot <= keys.shape[2] - tokens:
        out.fill_(math.nan)
        return
    caches = [cache.narrow(2, slot, tokens).transpose(1, 2) for cache in (keys, values)]
    sources = (query, query_bias, query_weight), (key, key_bias, key_weight)
    for part, (source, bias, weight) in enumerate([*sources, (value, value_bias, None)]):
        x = biased(source, bias).narrow(3, part % parts * head_dim, head_dim)
        if weight is not None:
            x = rms_normed(x, weight, eps, offset)
        if rotation is not None and part < 2:
            cos, sin = rotation.unsqueeze(3)
            low, high, rest = x.split([rotary_dim // 2, rotary_dim // 2, head_dim - rotary_dim], 3)
            rotated = torch.cat([low, high], 3) * cos + torch.cat([-high, low], 3) * sin
            x = torch.cat([rotated, rest], 3)
        (out, *caches)[part].copy_(x)


def _grouped_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    past: Tensor,
    scale: float,
    dropped: int,
    window: int,
    slopes: Tensor | None,
    out: Tensor,
) -> None:
    """Causal attention of the tokens that follow `past` others, whose own keys are in the cache.

    Neighbouring query heads share a key head. Token `i` lies in slot `i - dropped`. A query sees
    the last `window` tokens, itself included, or with a window of 0, all that the cache has.

    `positions` has each token's place in its sequence, or -1 for padding, which no query sees. With
    `slopes`, a key's score gains `slope * (its position - the query's)`, which is ALiBi. A query
    that sees no key gets zeros. If the tokens lie outside the cache, `out` is NaN.
    """
    (_, tokens, heads, _), kv_heads, slot = query.shape, keys.shape[1], int(past) - dropped
    if not 0 <= slot <= keys.shape[2] - tokens:
        out.fill_(math.nan)
        return
    slots, places = torch.arange(slot + tokens, device=query.device), positions[:, dropped:]
    for first in range(0, tokens, _QUERIES):
        block = slice(first, first + _QUERIES)
        own = slice(slot + first, min(slot + first + _QUERIES, slot + tokens))
        seen = slice(max(0, own.start - window + 1) if window else 0, own.stop)
        age = slots[own, None] - slots[seen]
        padding = places[:, None, seen, None] < 0
        hidden = (age < 0) | (age >= (window or math.inf)) | padding.mT.unsqueeze(1)
        grouped = query[:, block].float().unflatten(2, (kv_heads, heads // kv_heads))
        scores = torch.einsum("bqhgd,bhkd->bhgqk", grouped, keys[:, :, seen].float()) * scale
        if slopes is not None:
            distance = places[:, None, None, None, seen] - places[:, None, None, own, None]
            scores += slopes.view(kv_heads, -1, 1, 1) * distance
        weights = scores.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0)
        real_values = values[:, :, seen].float().masked_fill(padding, 0)
        out[:, block] = torch.einsum("bhgqk,bhkd->bqhgd", weights, real_values).flatten(2, 3)


_CACHE = "batch, kv_heads, capacity, head_dim"
_QUERY = "batch, tokens, heads, head_dim"
_LIMITS = {
    "dropped >= 0": "dropped must not be negative, and is {dropped}",
    "tokens <= capacity": "{tokens} tokens do not fit a cache of {capacity}",
    f"head_dim <= {MAX_HEAD_DIM}": f"head_dim may be {MAX_HEAD_DIM} at most, not {{head_dim}}",
}

ROTATE_AND_CACHE = Op(
    "rotate_and_cache",
    _rotate_and_cache,
    {
        "query": Input("batch, tokens, heads, parts * head_dim"),
        **dict.fromkeys(("key", "value"), Input("batch, tokens, kv_heads, parts * head_dim")),
        **dict.fromkeys(("keys", "values"), InPlace(_CACHE, contiguous=True)),
        "past": Input("", torch.int32),
        "dropped": Scalar(int, default=0),
        "rotary_dim": Scalar(int, default=0),
        "rotation": Input("2, batch, tokens, rotary_dim", torch.float32, default=None),
        "query_bias": Input("heads, parts * head_dim", default=None),
        "key_bias": Input("kv_heads, parts * head_dim", default=None),
        "value_bias": Input("kv_heads, parts * head_dim", default=None),
        **dict.fromkeys(("query_weight", "key_weight"), Input("head_dim", default=None)),
        "eps": Scalar(float, default=1e-6),
        "offset": Scalar(float, default=0.0),
        "parts": Scalar(int, default=1),
        "out": Output(_QUERY),
    },
    requires={
        **_LIMITS,
        "0 <= rotary_dim <= head_dim and rotary_dim % 2 == 0": (
            "rotary_dim must be even and at most {head_dim}, not {rotary_dim}"
        ),
        "eps >= 0": "eps must not be negative, and is {eps}",
        "parts in (1, 3)": "parts must be 1 or 3, not {parts}",
    },
    cases="ds_infer._ops.cases:ROTATE_AND_CACHE",
)
GROUPED_ATTENTION = Op(
    "grouped_attention",
    _grouped_attention,
    {
        "query": Input(_QUERY),
        **dict.fromkeys(("keys", "values"), Input(_CACHE, contiguous=True)),
        "positions": Input("batch, span", torch.int32),
        "past": Input("", torch.int32),
        "scale": Scalar(float),
        "dropped": Scalar(int, default=0),
        "window": Scalar(int, default=0),
        "slopes": Input("heads", torch.float32, default=None),
        "out": Output(_QUERY),
    },
    requires={
        **_LIMITS,
        "kv_heads > 0 and heads % kv_heads == 0": "{heads} heads cannot share {kv_heads} key heads",
        "span >= dropped + capacity": (
            "positions has {span} tokens, but must cover {dropped} dropped and {capacity} slots"
        ),
        "0 <= window < 2**31": "window must be 0, or a count of tokens, not {window}",
    },
    cases="ds_infer._ops.cases:GROUPED_ATTENTION",
)
