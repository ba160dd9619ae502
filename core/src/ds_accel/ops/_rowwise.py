"""Layer norm, GELU and residual ops. A residual is float32, so that depth adds no rounding.

Kernels take `[rows, width]` tensors, and vectors of `width`:

- `layer_norm(x, weight, bias, eps, out)`, where `x` may be float32;
- `add_layer_norm(x, x_bias, residual, weight, bias, eps, out)` updates `residual` too;
- `bias_gelu(x, bias)` updates `x`;
- `bias_residual(x, bias, residual)` updates `residual`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ds_accel._dispatch import Op
from ds_accel.ops._inference import Kernel, leading, operand, rows


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Over the last dimension. The result has the weight's dtype; `x` has that or float32."""
    weight = leading(weight, "weight", 1)
    x = operand(x, "x", (*x.shape[:-1], len(weight)), weight, weight.dtype, torch.float32)
    bias, out = operand(bias, "bias", weight.shape, weight), torch.empty_like(x, dtype=weight.dtype)
    if x.numel():
        LAYER_NORM.select(x.device, weight.dtype)[1](
            rows(x), weight, bias, _checked(eps), rows(out)
        )
    return out


def add_layer_norm(
    x: Tensor, x_bias: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The layer norm of `x + x_bias + residual`, and that sum in float32."""
    x, x_bias, total = _summands(x, x_bias, residual)
    weight, bias = (
        operand(weight, "weight", x_bias.shape, x),
        operand(bias, "bias", x_bias.shape, x),
    )
    out = torch.empty_like(x)
    if x.numel():
        kernel = ADD_LAYER_NORM.select(x.device, x.dtype)[1]
        kernel(rows(x), x_bias, rows(total), weight, bias, _checked(eps), rows(out))
    return out, total


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """GELU of `x + bias`, in the tanh form that BLOOM and GPT-2 use."""
    out = leading(x, "x").clone()
    bias = operand(bias, "bias", x.shape[-1:], x)
    if x.numel():
        BIAS_GELU.select(x.device, x.dtype)[1](rows(out), bias)
    return out


def bias_residual(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    """`x + bias + residual`, in float32."""
    x, bias, total = _summands(x, bias, residual)
    if x.numel():
        BIAS_RESIDUAL.select(x.device, x.dtype)[1](rows(x), bias, rows(total))
    return total


def _summands(x: Tensor, bias: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = leading(x, "x")
    residual = operand(residual, "residual", x.shape, x, x.dtype, torch.float32)
    return x, operand(bias, "the bias of x", x.shape[-1:], x), residual.to(torch.float32, copy=True)


def _checked(eps: float) -> float:
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, and is {eps}")
    return float(eps)


def _reference_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps))


def _reference_add_norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    _reference_residual(x, x_bias, residual)
    _reference_norm(residual, weight, bias, eps, out)


def _reference_gelu(x: Tensor, bias: Tensor) -> None:
    x.copy_(functional.gelu(x.float() + bias, approximate="tanh"))


def _reference_residual(x: Tensor, bias: Tensor, residual: Tensor) -> None:
    residual.add_(x.float() + bias)


LAYER_NORM: Op[Kernel] = Op("layer_norm", _reference_norm)
ADD_LAYER_NORM: Op[Kernel] = Op("add_layer_norm", _reference_add_norm)
BIAS_GELU: Op[Kernel] = Op("bias_gelu", _reference_gelu)
BIAS_RESIDUAL: Op[Kernel] = Op("bias_residual", _reference_residual)
