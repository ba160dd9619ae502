"""Attention through `torch.ops.hpu.sdpa_recomp_fwd` and `sdpa_recomp_bwd`.

Between the two go `m`, each query's highest score in the queries' dtype, and `linv` in fp32. A
weight is `exp(score - m) * linv`. The "fast" softmax would make `linv` bf16, so it is not used.
"""

from __future__ import annotations

import torch
from torch import Tensor

HIDDEN = -1e9  # the op works in slices, and one that is all minus infinity would give NaN
_NO_DROPOUT, _SOFTMAX = 0.0, "none"
_CAUSAL_TOKENS = 1024  # at other lengths, the causal mode's `m` and `linv` are not as above


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
) -> None:
    bias = _bias(query, mask)
    mixed, m, linv = attend(query, key, value, bias, scale, keeps_statistics=True)
    totals = _by_token(m.float() - linv.log())[..., 0]
    if mask is not None:  # the op would spread a query that sees no key over all of them
        sees_a_key = _for_each_sequence(mask.any(2), len(query))[..., None]
        mixed, totals = mixed.where(sees_a_key[..., None], 0), totals.where(sees_a_key, 0)
    out.copy_(mixed)
    log_sums.copy_(totals)


def attention_backward(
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
    # Any `m` will do if `linv` goes with it, so `linv` takes what rounding `m` loses. A query that
    # sees no key has an `m` of 0, against which all of its weights are 0.
    totals = log_sums[..., None]
    m = totals.to(query.dtype)
    linv = (m.float() - totals).exp()
    bias = _bias(query, mask)
    *operands, outs = _by_head(query, key, grad, query, key, value, bias, m, linv, out)
    settings = bias is None, _NO_DROPOUT, scale, _SOFTMAX
    found = torch.ops.hpu.sdpa_recomp_bwd(*operands, None, *settings, outs)
    for target, gradient in zip((grad_query, grad_key, grad_value), found, strict=True):
        target.copy_(_by_token(gradient))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    keeps_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens come before heads, in `bias` too. Without a bias, it is causal."""
    operands = _by_head(query, key, query, key, value, bias)
    settings = _NO_DROPOUT, scale, bias is None, keeps_statistics, _SOFTMAX, None, "left"
    mixed, m, linv, _ = torch.ops.hpu.sdpa_recomp_fwd(*operands, *settings)
    return _by_token(mixed), m, linv


def _bias(query: Tensor, mask: Tensor | None) -> Tensor | None:
    batch, tokens = query.shape[:2]
    if mask is None:
        if tokens % _CAUSAL_TOKENS == 0:
            return None
        places = torch.arange(tokens, device=query.device)
        mask = (places <= places[:, None])[None]
    bias = torch.full_like(mask, HIDDEN, dtype=query.dtype).masked_fill(mask, 0)
    return _for_each_sequence(bias, batch)[:, :, None]


def _for_each_sequence(masks: Tensor, batch: int) -> Tensor:
    if len(masks) == batch:
        return masks
    return masks[torch.arange(batch, device=masks.device) % len(masks)]


def _by_head(query: Tensor, key: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    """The op only broadcasts, so query heads that share a key head get a dimension of their own."""
    kv_heads = key.shape[2]

    def arranged(x: Tensor) -> Tensor:
        x = x.transpose(1, 2).contiguous()
        if kv_heads in (1, query.shape[2]):
            return x
        return torch.unflatten(x, 1, (min(kv_heads, x.shape[1]), -1))

    return [None if x is None else arranged(x) for x in tensors]


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(1, -3).transpose(1, 2)
