"""The steps of a transformer block that take each token by itself.

Arithmetic is float32, and a result is rounded once. A residual is float32, so that depth adds no
rounding.
"""

# An op returns whatever its outputs are.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_accel.tensors import check_like, check_plain


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight of `[outputs, inputs]`. The op that follows adds the bias."""
    return LINEAR(x, weight)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Over the last dimension. The result has the weight's dtype; `x` has that or float32."""
    return LAYER_NORM(x, weight, bias, eps)


def add_layer_norm(
    x: Tensor, x_bias: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The layer norm of `x + x_bias + residual`, and that sum in float32."""
    total = _widened(residual, x)
    return ADD_LAYER_NORM(x, x_bias, total, weight, bias, eps), total


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """GELU of `x + bias`, in the tanh form that BLOOM and GPT-2 use."""
    check_plain(x, "x")
    BIAS_GELU(out := x.clone(memory_format=torch.contiguous_format), bias)
    return out


def bias_residual(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    """`x + bias + residual`, in float32."""
    BIAS_RESIDUAL(x, bias, total := _widened(residual, x))
    return total


def _widened(residual: Tensor, x: Tensor) -> Tensor:
    check_plain(x, "x")
    check_like(residual, "residual", x.shape, x.device, (x.dtype, torch.float32))
    return residual.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`x @ weight.T`. torch's product is often the vendor's best, so this kernel is optional."""
    torch.mm(x, weight.t(), out=out)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    """The layer norm of each row of `x`."""
    out.copy_(functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps))


def _add_layer_norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    """Add `x + x_bias` to `residual`, and take the layer norm of the sum."""
    _bias_residual(x, x_bias, residual)
    _layer_norm(residual, weight, bias, eps, out)


def _bias_gelu(x: Tensor, bias: Tensor) -> None:
    """Replace `x` with the GELU of `x + bias`, in the tanh form."""
    x.copy_(functional.gelu(x.float() + bias, approximate="tanh"))


def _bias_residual(x: Tensor, bias: Tensor, residual: Tensor) -> None:
    """Add `x + bias` to `residual`."""
    residual.add_(x.float() + bias)


_ROWS, _VECTOR = "*rows, hidden_size", Input("hidden_size")
_RESIDUAL = InPlace(_ROWS, torch.float32)
_NORM: dict[str, Input | Scalar] = {
    "weight": _VECTOR,
    "bias": _VECTOR,
    "eps": Scalar(float),
    "out": Output(_ROWS),
}
_VALID_EPS = {"eps >= 0": "eps must not be negative, and is {eps}"}

LINEAR = Op(
    "linear",
    _linear,
    {
        "x": Input("*rows, inputs"),
        "weight": Input("outputs, inputs"),
        "out": Output("*rows, outputs"),
    },
    cases=f"{__name__}.cases:LINEAR",
    tuned_reference=True,
)
LAYER_NORM = Op(
    "layer_norm",
    _layer_norm,
    {"x": Input(_ROWS, ("dtype", torch.float32)), **_NORM},
    requires=_VALID_EPS,
    cases=f"{__name__}.cases:LAYER_NORM",
)
ADD_LAYER_NORM = Op(
    "add_layer_norm",
    _add_layer_norm,
    {"x": Input(_ROWS), "x_bias": _VECTOR, "residual": _RESIDUAL, **_NORM},
    requires=_VALID_EPS,
    cases=f"{__name__}.cases:ADD_LAYER_NORM",
)
BIAS_GELU = Op(
    "bias_gelu",
    _bias_gelu,
    {"x": InPlace(_ROWS), "bias": _VECTOR},
    cases=f"{__name__}.cases:BIAS_GELU",
)
BIAS_RESIDUAL = Op(
    "bias_residual",
    _bias_residual,
    {"x": Input(_ROWS), "bias": _VECTOR, "residual": _RESIDUAL},
    cases=f"{__name__}.cases:BIAS_RESIDUAL",
)
