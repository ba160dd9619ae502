"""Rotary positions with the cache write, and grouped-query attention."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._kernels.linear import multiplies_pairs
from ds_cpu._native import DTYPE_CODES, Bound, Native


def rotate_and_cache(
    native: Native,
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
) -> Bound:
    return native.rotate_and_cache(
        query=query,
        key=key,
        value=value,
        query_bias=query_bias,
        key_bias=key_bias,
        value_bias=value_bias,
        query_weight=query_weight,
        key_weight=key_weight,
        rotation=rotation,
        past=past,
        keys=keys,
        values=values,
        out=out,
        dropped=dropped,
        rotary_dim=rotary_dim,
        parts=parts,
        eps=eps,
        offset=offset,
        **_sizes(out, keys),
    )


def grouped_attention(
    native: Native,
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
) -> Bound:
    return native.grouped_attention(
        query=query,
        keys=keys,
        values=values,
        positions=positions,
        past=past,
        slopes=slopes,
        out=out,
        may_pair=multiplies_pairs(native.variant),
        span=positions.shape[1],
        dropped=dropped,
        window=window,
        scale=scale,
        **_sizes(query, keys),
    )


def _sizes(query: Tensor, keys: Tensor) -> dict[str, int]:
    (batch, tokens, heads, head_dim), (_, kv_heads, capacity, _) = query.shape, keys.shape
    return {
        "dtype": DTYPE_CODES[query.dtype],
        "batch": batch,
        "tokens": tokens,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "capacity": capacity,
    }
