"""The attention ops."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def split_qkv(
    native: Native,
    qkv: Tensor,
    bias: Tensor,
    interleaved: bool,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
) -> Bound:
    batch, heads, tokens, head_dim = query.shape
    return native.split_qkv(
        qkv=qkv,
        bias=bias,
        query=query,
        keys=keys,
        values=values,
        dtype=DTYPE_CODES[qkv.dtype],
        interleaved=interleaved,
        batch=batch,
        heads=heads,
        tokens=tokens,
        head_dim=head_dim,
        capacity=keys.shape[2],
        start=start,
    )


def masked_softmax(
    native: Native, scores: Tensor, scale: float, slopes: Tensor, positions: Tensor
) -> Bound:
    batch, heads, queries, length = scores.shape
    return native.masked_softmax(
        scores=scores,
        dtype=DTYPE_CODES[scores.dtype],
        queries=queries,
        slopes=slopes,
        positions=positions,
        batch=batch,
        heads=heads,
        length=length,
        scale=scale,
    )


def attend(
    native: Native,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    slopes: Tensor,
    positions: Tensor,
    out: Tensor,
) -> Bound:
    batch, heads, capacity, head_dim = keys.shape
    return native.attend(
        query=query,
        keys=keys,
        values=values,
        out=out,
        dtype=DTYPE_CODES[query.dtype],
        head_dim=head_dim,
        capacity=capacity,
        slopes=slopes,
        positions=positions,
        batch=batch,
        heads=heads,
        length=positions.shape[1],
        scale=scale,
    )
