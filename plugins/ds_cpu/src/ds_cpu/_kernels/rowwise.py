"""Layer norm, GELU and residual ops."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ds_cpu._native import DTYPE_CODES, Bound, Native


def layer_norm(
    native: Native, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> Bound:
    return _rows(native.add_and_norm, x, None, None, weight, bias, eps, out)


def add_layer_norm(
    native: Native,
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor,
) -> Bound:
    return _rows(native.add_and_norm, x, x_bias, residual, weight, bias, eps, out)


def bias_residual(native: Native, x: Tensor, bias: Tensor, residual: Tensor) -> Bound:
    return _rows(native.add_and_norm, x, bias, residual)


def bias_gelu(native: Native, x: Tensor, bias: Tensor) -> Bound:
    return _rows(native.bias_gelu, x, bias)


def _rows(
    entry: Callable[..., Bound],
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
    out: Tensor | None = None,
) -> Bound:
    (rows, hidden_size), x_dtype = x.shape, DTYPE_CODES[x.dtype]
    return entry(
        x=x,
        x_bias=x_bias,
        residual=residual,
        weight=weight,
        bias=bias,
        out=out,
        dtype=x_dtype if out is None else DTYPE_CODES[out.dtype],
        x_dtype=x_dtype,
        rows=rows,
        hidden_size=hidden_size,
        eps=eps,
    )
