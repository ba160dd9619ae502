"""`attention_forward` and `attention_backward`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ds_cpu._kernels.linear import multiplies_pairs
from ds_cpu._native import DTYPE_CODES, Bound, Native


def attention_forward(
    native: Native,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
) -> Bound:
    shared = _shared(native, query, key, value, scale, mask, out, log_sums)
    return native.attention_forward(
        grad=None, grad_query=None, grad_key=None, grad_value=None, **shared
    )


def attention_backward(
    native: Native,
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
) -> Bound:
    shared = _shared(native, query, key, value, scale, mask, out, log_sums)
    return native.attention_backward(
        grad=grad, grad_query=grad_query, grad_key=grad_key, grad_value=grad_value, **shared
    )


def _shared(
    native: Native,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
) -> dict[str, Any]:
    return {
        **dict(zip(("batch", "tokens", "heads", "head_dim"), query.shape, strict=True)),
        **{"query": query, "key": key, "value": value, "out": out, "log_sums": log_sums},
        **{"mask": mask, "masks": 1 if mask is None else len(mask), "kv_heads": key.shape[2]},
        "dtype": DTYPE_CODES[query.dtype],
        "may_pair": multiplies_pairs(native.variant),
        "scale": scale,
    }
