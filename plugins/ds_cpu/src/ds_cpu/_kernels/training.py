"""The ops of fused training that take each token by itself."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._kernels.gated_mlp import gated_activation
from ds_cpu._native import DTYPE_CODES, Bound, Native


def _rows(x: Tensor, width: str) -> dict[str, int]:
    return {"dtype": DTYPE_CODES[x.dtype], "rows": x.shape[0], width: x.shape[1]}


def rms_norm_forward(native: Native, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Bound:
    return native.rms_norm_forward(
        x=x, grad=None, weight=weight, out=out, grad_weight=None, eps=eps, **_rows(x, "hidden_size")
    )


def rms_norm_backward(
    native: Native,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad_weight: Tensor | None,
    grad_x: Tensor,
) -> Bound:
    return native.rms_norm_backward(
        x=x,
        grad=grad,
        weight=weight,
        out=grad_x,
        grad_weight=grad_weight,
        eps=eps,
        **_rows(x, "hidden_size"),
    )


def rotate_heads(
    native: Native, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, out: Tensor
) -> Bound:
    batch, tokens, heads, head_dim = x.shape
    return native.rotate_heads(
        x=x,
        cos=cos,
        sin=sin,
        out=out,
        dtype=DTYPE_CODES[x.dtype],
        transposed=transposed,
        rows=batch * tokens,
        table_rows=len(cos) * tokens,
        heads=heads,
        head_dim=head_dim,
        rotary_dim=cos.shape[2],
    )


def gated_forward(native: Native, gate: Tensor, up: Tensor, activation: str, out: Tensor) -> Bound:
    return gated_activation(native, gate, up, activation, None, None, out)


def gated_backward(
    native: Native,
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    out: Tensor,
) -> Bound:
    return native.gated_backward(
        gate=gate,
        up=up,
        grad=grad,
        grad_gate=grad_gate,
        grad_up=grad_up,
        out=out,
        is_gelu=activation == "gelu_tanh",
        **_rows(gate, "inner_size"),
    )


def cross_entropy_forward(
    native: Native,
    logits: Tensor,
    labels: Tensor,
    first: int,
    softcap: float,
    log_sums: Tensor,
    chosen: Tensor,
) -> Bound:
    return native.cross_entropy_forward(
        logits=logits,
        labels=labels,
        log_sums=log_sums,
        chosen=chosen,
        grads=None,
        first=first,
        softcap=softcap,
        **_rows(logits, "columns"),
    )


def cross_entropy_backward(
    native: Native,
    logits: Tensor,
    labels: Tensor,
    first: int,
    softcap: float,
    log_sums: Tensor,
    grads: Tensor,
) -> Bound:
    return native.cross_entropy_backward(
        logits=logits,
        labels=labels,
        log_sums=log_sums,
        chosen=None,
        grads=grads,
        first=first,
        softcap=softcap,
        **_rows(logits, "columns"),
    )
