"""Writing a flat list of tokens to a paged cache, and attending over it.

Where the tokens lie is given in tensors, so one bound call or captured graph serves every step.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.ops.rowwise import biased, rms_normed

MAX_HEAD_DIM = 1024  # kernels keep a head on the stack, or in registers
_QUERIES = 256  # at a time, which bounds the scores' memory and skips most of what is masked


def _rotate_and_store(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rotary_dim: int,
    rotation: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    value_weight: Tensor | None,
    eps: float,
    offset: float,
    parts: int,
    out: Tensor,
) -> None:
    """Finish the projections: the queries go to `out`, and the keys and values to the cache.

    Each head gets its bias, and then its RMSNorm, which scales by `offset + weight`. The first
    `rotary_dim` elements of a query or a key are rotated, half against half, by the cosines and
    sines in `rotation`. A step whose tensor is absent is skipped, and so is an absent key or value.

    A token's slot is its block's number times `block_size`, plus its place in the block. If there
    is no such slot, the token is not stored and its `out` is NaN. With `parts=3`, each input holds
    a query, a key and a value for every head, as BLOOM's projection does, and only its own third is
    read.
    """
    blocks, _, block_size, head_dim = keys.shape
    if not len(slots):
        return
    exists = (slots >= 0) & (slots < blocks * block_size)
    # So that no shape depends on the slots, a token without one repeats the write of a token with
    # one. If there is none, they all write back what the first slot holds.
    writers = torch.arange(len(slots), device=slots.device).where(exists, exists.int().argmax())
    stored = slots.where(exists, 0)[writers].long()
    at = stored // block_size, slice(None), stored % block_size
    sources = (query, query_bias, query_weight), (key, key_bias, key_weight)
    for part, (source, bias, weight) in enumerate([*sources, (value, value_bias, value_weight)]):
        if source is None:
            continue
        x = biased(source, bias).narrow(2, part % parts * head_dim, head_dim)
        if weight is not None:
            x = rms_normed(x, weight, eps, offset)
        if rotation is not None and part < 2:
            cos, sin = rotation.unsqueeze(2)
            low, high, rest = x.split([rotary_dim // 2, rotary_dim // 2, head_dim - rotary_dim], 2)
            rotated = torch.cat([low, high], 2) * cos + torch.cat([-high, low], 2) * sin
            x = torch.cat([rotated, rest], 2)
        if part:
            cache = (keys, values)[part - 1]
            cache[at] = x[writers].to(cache.dtype).where(exists.any(), cache[at])
        else:
            out.copy_(x.masked_fill(~exists[:, None, None], math.nan))


def _paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    positions: Tensor | None,
    slopes: Tensor | None,
    out: Tensor,
) -> None:
    """Causal attention of the last tokens of each sequence, whose own keys are in the cache.

    Sequence `i` has the queries from `starts[i]` up to `starts[i + 1]`, and `starts` rises from 0
    to `tokens`. It has `lengths[i]` keys, in the blocks that `table[i]` lists. If they do not fit
    there, or are fewer than its queries, its `out` is NaN. Neighbouring query heads share a key
    head. A query sees the last `window` keys, its own included, or with a window of 0, all.

    `positions` has each key's place in its sequence, or -1 for padding. No query sees padding, or
    a block that does not exist, and one that sees no key gets zeros. With `slopes`, a key's score
    gains `slope * (its position - the query's)`, which is ALiBi.
    """
    blocks, kv_heads, block_size, _ = keys.shape
    bounds = itertools.pairwise(starts.tolist())
    for index, ((start, end), length) in enumerate(zip(bounds, lengths.tolist(), strict=True)):
        if not end - start <= length <= table.shape[1] * block_size:
            out[start:end] = math.nan
            continue
        slots = torch.arange(length, device=query.device)
        places = slots if positions is None else positions[index, :length]
        for first in range(start, end, _QUERIES):
            rows = slice(first, min(first + _QUERIES, end))
            own = slice(rows.start + length - end, rows.stop + length - end)
            seen = slice(max(0, own.start - window + 1) if window else 0, own.stop)
            numbers, age = table[index, slots[seen] // block_size], slots[own, None] - slots[seen]
            absent = (places[seen] < 0) | (numbers < 0) | (numbers >= blocks)
            hidden = (age < 0) | (age >= (window or math.inf)) | absent
            at = numbers.clamp(0, blocks - 1), slice(None), slots[seen] % block_size
            grouped = query[rows].float().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys[at].float()) * scale
            if slopes is not None:
                scores += slopes.view(kv_heads, -1, 1, 1) * (places[seen] - places[own, None])
            weights = scores.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0)
            real_values = values[at].float().masked_fill(absent[:, None, None], 0)
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, real_values).flatten(1, 2)


_CACHE = "blocks, kv_heads, block_size, head_dim"
_QUERY = "tokens, heads, head_dim"
_LIMITS = {
    "0 < blocks * block_size < 2**31": "the cache has {blocks} blocks of {block_size} tokens",
    f"head_dim <= {MAX_HEAD_DIM}": f"head_dim may be {MAX_HEAD_DIM} at most, not {{head_dim}}",
}

ROTATE_AND_STORE = Op(
    "rotate_and_store",
    _rotate_and_store,
    {
        "query": Input("tokens, heads, parts * head_dim"),
        **dict.fromkeys(
            ("key", "value"), Input("tokens, kv_heads, parts * head_dim", default=None)
        ),
        **dict.fromkeys(("keys", "values"), InPlace(_CACHE, contiguous=True)),
        "slots": Input("tokens", torch.int32),
        "rotary_dim": Scalar(int, default=0),
        "rotation": Input("2, tokens, rotary_dim", torch.float32, default=None),
        "query_bias": Input("heads, parts * head_dim", default=None),
        "key_bias": Input("kv_heads, parts * head_dim", default=None),
        "value_bias": Input("kv_heads, parts * head_dim", default=None),
        **dict.fromkeys(
            ("query_weight", "key_weight", "value_weight"), Input("head_dim", default=None)
        ),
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
    cases="ds_models.ops.cases.serving:ROTATE_AND_STORE",
)
PAGED_ATTENTION = Op(
    "paged_attention",
    _paged_attention,
    {
        "query": Input(_QUERY),
        **dict.fromkeys(("keys", "values"), Input(_CACHE, contiguous=True)),
        "table": Input("sequences, table_width", torch.int32),
        "starts": Input("sequences + 1", torch.int32),
        "lengths": Input("sequences", torch.int32),
        "scale": Scalar(float),
        "window": Scalar(int, default=0),
        "positions": Input("sequences, table_width * block_size", torch.int32, default=None),
        "slopes": Input("heads", torch.float32, default=None),
        "out": Output(_QUERY),
    },
    requires={
        **_LIMITS,
        "kv_heads > 0 and heads % kv_heads == 0": "{heads} heads cannot share {kv_heads} key heads",
        "0 <= window < 2**31": "window must be 0, or a count of tokens, not {window}",
    },
    cases="ds_models.ops.cases.serving:PAGED_ATTENTION",
)
