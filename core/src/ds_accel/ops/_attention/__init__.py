"""Causal attention over a preallocated cache. Arithmetic is float32."""

# An op returns whatever its outputs are.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_accel.tensors import check_plain


def split_qkv(
    qkv: Tensor, bias: Tensor, keys: Tensor, values: Tensor, start: int, interleaved: bool = True
) -> Tensor:
    """Add the bias, write keys and values from token `start` on, and return the queries.

    `qkv` is `[batch, tokens, 3 * heads * head_dim]`, and the cache `[batch, heads, capacity,
    head_dim]`. The queries are `[batch, heads, tokens, head_dim]`.
    """
    return SPLIT_QKV(qkv, bias, bool(interleaved), keys, values, start)


def masked_softmax(
    scores: Tensor, scale: float, slopes: Tensor | None = None, positions: Tensor | None = None
) -> Tensor:
    """The causal softmax of `scale * scores`, which are `[batch, heads, queries, length]`."""
    check_plain(scores, "scores")
    out = scores.clone(memory_format=torch.contiguous_format)
    MASKED_SOFTMAX(out, scale, slopes, positions)
    return out


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    length: int,
    scale: float,
    slopes: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Attention of one token, `[batch, heads, 1, head_dim]`, over the first `length` of the cache.

    The result is `[batch, heads * head_dim]`.
    """
    return ATTEND(query, keys, values, scale, slopes, positions, length=length)


def _split_qkv(
    qkv: Tensor,
    bias: Tensor,
    interleaved: bool,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
) -> None:
    """Split `qkv + bias` into `query`, and keys and values that are cached from token `start`.

    If `interleaved`, the last dimension runs by head, and then by query, key and value, as in
    BLOOM. Otherwise it runs the other way round, as in GPT-2.
    """
    _, heads, tokens, _ = query.shape
    parts = (qkv + bias).unflatten(2, (heads, 3, -1) if interleaved else (3, heads, -1))
    targets = query, keys.narrow(2, start, tokens), values.narrow(2, start, tokens)
    for target, part in zip(targets, parts.unbind(3 if interleaved else 2), strict=True):
        target.copy_(part.transpose(1, 2))


def _masked_softmax(scores: Tensor, scale: float, slopes: Tensor, positions: Tensor) -> None:
    """The causal softmax of `scale * scores`. The queries are the last of the `length` tokens.

    `positions` has each token's place in its sequence, or -1 for padding. A key's score gains
    `slope * (its position - the query's)`, which is ALiBi. A query that sees no key gets zeros.
    """
    queries, length = scores.shape[2:]
    of_keys, of_queries = positions[:, None, None, :], positions[:, None, -queries:, None]
    future = positions.new_ones(queries, length, dtype=torch.bool).triu(length - queries + 1)
    hidden = future | (of_keys < 0)
    logits = scores.float() * scale + slopes[:, None, None] * (of_keys - of_queries)
    scores.copy_(logits.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0))


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    slopes: Tensor,
    positions: Tensor,
    out: Tensor,
) -> None:
    """One token's attention over the first `length` of the cache, weighted as `masked_softmax`."""
    length = positions.shape[1]
    scores = query.float() @ keys[:, :, :length].float().mT
    _masked_softmax(scores, scale, slopes, positions)
    out.copy_((scores @ values[:, :, :length].float()).flatten(1))


def _no_slopes(sizes: Mapping[str, int], device: torch.device) -> Tensor:
    return torch.zeros(sizes["heads"], dtype=torch.float32, device=device)


def _no_padding(sizes: Mapping[str, int], device: torch.device) -> Tensor:
    return torch.arange(sizes["length"], dtype=torch.int32, device=device).repeat(sizes["batch"], 1)


_CACHE = "batch, heads, capacity, head_dim"
_WEIGHTING: dict[str, Input | Scalar] = {
    "scale": Scalar(float),
    "slopes": Input("heads", torch.float32, default=_no_slopes),
    "positions": Input("batch, length", torch.int32, default=_no_padding),
}

SPLIT_QKV = Op(
    "split_qkv",
    _split_qkv,
    {
        "qkv": Input("batch, tokens, 3 * heads * head_dim"),
        "bias": Input("3 * heads * head_dim"),
        "interleaved": Scalar(bool),
        "query": Output("batch, heads, tokens, head_dim"),
        **dict.fromkeys(("keys", "values"), InPlace(_CACHE, contiguous=True)),
        "start": Scalar(int),
    },
    requires={
        "0 <= start <= capacity - tokens": (
            "{tokens} tokens from {start} do not fit a cache of {capacity}"
        )
    },
    cases=f"{__name__}.cases:SPLIT_QKV",
)
MASKED_SOFTMAX = Op(
    "masked_softmax",
    _masked_softmax,
    {"scores": InPlace("batch, heads, queries, length"), **_WEIGHTING},
    requires={"queries <= length": "there are {queries} queries but only {length} keys"},
    cases=f"{__name__}.cases:MASKED_SOFTMAX",
)
ATTEND = Op(
    "attend",
    _attend,
    {
        "query": Input("batch, heads, 1, head_dim"),
        **dict.fromkeys(("keys", "values"), Input(_CACHE, contiguous=True)),
        **_WEIGHTING,
        "out": Output("batch, heads * head_dim"),
    },
    requires={
        "1 <= length <= capacity": "length must be from 1 to {capacity}, not {length}",
        # Kernels keep a head on the stack, or in registers.
        "head_dim <= 16384": "heads may be 16384 wide at most, not {head_dim}",
    },
    cases=f"{__name__}.cases:ATTEND",
)
