"""Grouped-query attention over whole sequences, forward and backward."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.contracts import Input, Op, Output, Scalar
from ds_models.ops import wide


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


_QUERIES, _KEYS = "batch, tokens, heads, head_dim", "batch, tokens, kv_heads, head_dim"
_TOTALS = "batch, tokens, heads"
_INPUTS = {"query": Input(_QUERIES), "key": Input(_KEYS), "value": Input(_KEYS)}
_SETTINGS: dict[str, Input | Scalar] = {
    "scale": Scalar(float),
    "mask": Input("masks, tokens, tokens", torch.bool, default=None),
}
_REQUIRES = {
    "kv_heads and heads % kv_heads == 0": "{heads} query heads cannot share {kv_heads} key heads",
}

ATTENTION_FORWARD = Op(
    "attention_forward",
    _attention_forward,
    {**_INPUTS, **_SETTINGS, "out": Output(_QUERIES), "log_sums": Output(_TOTALS, torch.float32)},
    requires=_REQUIRES,
    cases="ds_models.ops.cases.training:ATTENTION_FORWARD",
)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    _attention_backward,
    {
        "grad": Input(_QUERIES),
        **_INPUTS,
        "out": Input(_QUERIES),
        "log_sums": Input(_TOTALS, torch.float32),
        **_SETTINGS,
        "grad_query": Output(_QUERIES),
        **dict.fromkeys(("grad_key", "grad_value"), Output(_KEYS)),
    },
    requires=_REQUIRES,
    cases="ds_models.ops.cases.training:ATTENTION_BACKWARD",
)
