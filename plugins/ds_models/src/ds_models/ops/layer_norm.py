"""The layer norm and the GELU of GPT-2 and BLOOM."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.ops.rowwise import VALID_EPS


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
    residual.add_(x.float() + x_bias)
    _layer_norm(residual, weight, bias, eps, out)


def _bias_gelu(x: Tensor, bias: Tensor) -> None:
    """Replace `x` with the GELU of `x + bias`, in the tanh form."""
    x.copy_(functional.gelu(x.float() + bias, approximate="tanh"))


_ROWS, _VECTOR = "*rows, hidden_size", Input("hidden_size")
_RESIDUAL = InPlace(_ROWS, torch.float32)
_NORM: dict[str, Input | Scalar] = {
    "weight": _VECTOR,
    "bias": _VECTOR,
    "eps": Scalar(float),
    "out": Output(_ROWS),
}


LAYER_NORM = Op(
    "layer_norm",
    _layer_norm,
    {"x": Input(_ROWS, ("dtype", torch.float32)), **_NORM},
    requires=VALID_EPS,
    cases="ds_models.ops.cases.serving:LAYER_NORM",
)
ADD_LAYER_NORM = Op(
    "add_layer_norm",
    _add_layer_norm,
    {"x": Input(_ROWS), "x_bias": _VECTOR, "residual": _RESIDUAL, **_NORM},
    requires=VALID_EPS,
    cases="ds_models.ops.cases.serving:ADD_LAYER_NORM",
)
BIAS_GELU = Op(
    "bias_gelu",
    _bias_gelu,
    {"x": InPlace(_ROWS), "bias": _VECTOR},
    cases="ds_models.ops.cases.serving:BIAS_GELU",
)
