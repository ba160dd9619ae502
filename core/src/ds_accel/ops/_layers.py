"""Functions for a few of the ops that the package ds-accel-models declares."""

# An op returns whatever its outputs are.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.contracts import op_named
from ds_accel.tensors import check_like, check_plain


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight of `[outputs, inputs]`. The op that follows adds the bias."""
    return op_named("linear")(x, weight)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Over the last dimension. The result has the weight's dtype; `x` has that or float32."""
    return op_named("layer_norm")(x, weight, bias, eps)


def add_layer_norm(
    x: Tensor, x_bias: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The layer norm of `x + x_bias + residual`, and that sum in float32."""
    check_plain(x, "x")
    check_like(residual, "residual", x.shape, x.device, (x.dtype, torch.float32))
    total = residual.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return op_named("add_layer_norm")(x, x_bias, total, weight, bias, eps), total


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """GELU of `x + bias`, in the tanh form that BLOOM and GPT-2 use."""
    check_plain(x, "x")
    op_named("bias_gelu")(out := x.clone(memory_format=torch.contiguous_format), bias)
    return out
