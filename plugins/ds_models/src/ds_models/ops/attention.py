"""Grouped-query attention over whole sequences, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ds_accel.contracts import Input, Op, Output, Scalar
from ds_models.ops import wide

_TILE = 128


def _by_head(x: Tensor, kv_heads: int) -> Tensor:
    """As [batch, key head, query head of its group, token, ...]."""
    return torch.unflatten(wide(x), 2, (kv_heads, -1)).movedim(1, 3)


def _by_token(x: Tensor) -> Tensor:
    return x.movedim(3, 1).flatten(2, 3)


def _scores(query: Tensor, key: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    tokens, kv_heads = key.shape[1:3]
    if mask is None:
        mask = torch.ones(1, tokens, tokens, dtype=torch.bool, device=key.device).tril()
    mask = mask[torch.arange(len(key), device=key.device) % len(mask)]
    scores = _by_head(query, kv_heads) @ _by_head(key, kv_heads).mT * scale
    return scores.where(mask[:, None, None], -math.inf)


def _attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    """Attention of each token to the keys that its row of `mask` allows, or else causal attention.

    Neighbouring query heads share a key head. `log_sums` gets the log-sum-exp of each query's
    scores. Both results are 0 for a query that sees no key. Sequence `n` takes mask `n % masks`.
    A bfloat16 kernel may round the weights to bfloat16, here and in `attention_backward`.
    """
    scores = _scores(query, key, scale, mask)
    totals = scores.logsumexp(-1)
    totals = totals.where(totals != -math.inf, 0)
    out.copy_(_by_token((scores - totals[..., None]).exp() @ _by_head(value, key.shape[2])))
    log_sums.copy_(_by_token(totals))


def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    mask: Tensor | None,
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
) -> None:
    """The gradients of `attention_forward`'s inputs, given its results."""
    grads, queries, keys, values, outs, totals = (
        _by_head(x, key.shape[2]) for x in (grad, query, key, value, out, log_sums)
    )
    weights = (_scores(query, key, scale, mask) - totals[..., None]).exp()
    slopes = weights * (grads @ values.mT - (grads * outs).sum(-1, keepdim=True)) * scale
    grad_query.copy_(_by_token(slopes @ keys))
    grad_key.copy_(_by_token((slopes.mT @ queries).sum(2, keepdim=True)))
    grad_value.copy_(_by_token((weights.mT @ grads).sum(2, keepdim=True)))


def mask_from(first_keys: Tensor, begin: int = 0, start: int = 0) -> Tensor:
    """The dense mask that they stand for, of the keys from `begin` and the queries from `start`."""
    places = torch.arange(first_keys.shape[1], device=first_keys.device)
    return (places[begin:] >= first_keys[:, start:, None]) & (
        places[begin:] <= places[start:, None]
    )


def _tiles(first_keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some queries at a time, with the keys that any of them sees, and their mask."""
    starts = range(0, first_keys.shape[1], _TILE)
    for start, begins in zip(starts, first_keys[:, ::_TILE].T.tolist(), strict=True):
        begin, end = min(begins, default=0), start + _TILE
        yield slice(start, end), slice(begin, end), mask_from(first_keys[:, :end], begin, start)


def _varlen_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    first_keys: Tensor,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    """`attention_forward` for packed sequences and windows, with no mask.

    Token `t` of a row sees the keys from `first_keys[t]` up to its own. That is from 0 to `t`, and
    never falls along the row. A kernel's time should follow the number of keys that are seen. With
    either 16-bit dtype, it may round the weights to that dtype.
    """
    for rows, keys, mask in _tiles(first_keys):
        inputs = query[:, rows], key[:, keys], value[:, keys]
        _attention_forward(*inputs, scale, mask, out[:, rows], log_sums[:, rows])


def _varlen_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    first_keys: Tensor,
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
) -> None:
    """The gradients of `varlen_attention_forward`'s inputs, given its results."""
    totals = wide(key.new_zeros(2, *key.shape))
    for rows, keys, mask in _tiles(first_keys):
        inputs, parts = (query[:, rows], key[:, keys], value[:, keys]), totals[:, :, keys].clone()
        saved, grads = (out[:, rows], log_sums[:, rows]), (grad_query[:, rows], parts[0], parts[1])
        _attention_backward(grad[:, rows], *inputs, *saved, scale, mask, *grads)
        totals[:, :, keys] += parts
    grad_key.copy_(totals[0])
    grad_value.copy_(totals[1])


_QUERIES, _KEYS = "batch, tokens, heads, head_dim", "batch, tokens, kv_heads, head_dim"
_TOTALS = "batch, tokens, heads"
_INPUTS = {"query": Input(_QUERIES), "key": Input(_KEYS), "value": Input(_KEYS)}
_REQUIRES = {
    "kv_heads and heads % kv_heads == 0": "{heads} query heads cannot share {kv_heads} key heads",
}


def _declare(name: str, forward: Any, backward: Any, **visible: Input) -> tuple[Op, Op]:
    settings: dict[str, Input | Scalar] = {"scale": Scalar(float), **visible}
    results = {"out": Output(_QUERIES), "log_sums": Output(_TOTALS, torch.float32)}
    saved = {**_INPUTS, "out": Input(_QUERIES), "log_sums": Input(_TOTALS, torch.float32)}
    grads = {"grad_query": Output(_QUERIES), "grad_key": Output(_KEYS), "grad_value": Output(_KEYS)}
    cases = f"ds_models.ops.cases.training:{name.upper()}"
    return (
        Op(
            f"{name}_forward",
            forward,
            {**_INPUTS, **settings, **results},
            requires=_REQUIRES,
            cases=f"{cases}_FORWARD",
        ),
        Op(
            f"{name}_backward",
            backward,
            {"grad": Input(_QUERIES), **saved, **settings, **grads},
            requires=_REQUIRES,
            cases=f"{cases}_BACKWARD",
        ),
    )


ATTENTION_FORWARD, ATTENTION_BACKWARD = _declare(
    "attention",
    _attention_forward,
    _attention_backward,
    mask=Input("masks, tokens, tokens", torch.bool, default=None),
)
VARLEN_ATTENTION_FORWARD, VARLEN_ATTENTION_BACKWARD = _declare(
    "varlen_attention",
    _varlen_attention_forward,
    _varlen_attention_backward,
    first_keys=Input("batch, tokens", torch.int32),
)
