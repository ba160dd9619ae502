"""The matrix product, RMSNorm and the gated activation, which take each token by itself."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar

VALID_EPS = {"eps >= 0": "eps must not be negative, and is {eps}"}
KNOWN_ACTIVATION = {
    "activation in ('silu', 'gelu_tanh')": "activation must be silu or gelu_tanh, not {activation}"
}


def rms_normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias.float()


def activated(x: Tensor, activation: str) -> Tensor:
    return functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")


def _linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`x @ weight.T`. torch's product is often the vendor's best, so this kernel is optional."""
    torch.mm(x, weight.t(), out=out)


def _add_rms_norm(
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    x: Tensor | None,
    x_bias: Tensor | None,
    x_weight: Tensor | None,
    x_eps: float,
    out: Tensor,
) -> None:
    """Add `x + x_bias` to `residual`, and take the RMSNorm of the sum. Without `x`, add nothing.

    A norm scales by `offset + weight`. With `x_weight`, `x + x_bias` goes through a norm of its own
    before it is added. Gemma has such norms, and an offset of 1.
    """
    if x is not None:
        change = biased(x, x_bias)
        residual.add_(change if x_weight is None else rms_normed(change, x_weight, x_eps, offset))
    out.copy_(rms_normed(residual, weight, eps, offset))


def _gated_activation(
    gate: Tensor,
    up: Tensor,
    activation: str,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    out: Tensor,
) -> None:
    """`activation(gate + gate_bias) * (up + up_bias)`, with `silu` or `gelu_tanh`."""
    out.copy_(activated(biased(gate, gate_bias), activation) * biased(up, up_bias))


def _sigmoid_gate(x: Tensor, gate: Tensor) -> None:
    """Multiply `x` by the sigmoid of `gate`, which has a value for each element or for each row."""
    x.copy_(x * gate.float().sigmoid())


LINEAR = Op(
    "linear",
    _linear,
    {
        "x": Input("*rows, inputs"),
        "weight": Input("outputs, inputs"),
        "out": Output("*rows, outputs"),
    },
    cases="ds_models.ops.cases.serving:LINEAR",
    tuned_reference=True,
)
ADD_RMS_NORM = Op(
    "add_rms_norm",
    _add_rms_norm,
    {
        "residual": InPlace("*rows, hidden_size", torch.float32),
        "weight": Input("hidden_size"),
        "eps": Scalar(float),
        "offset": Scalar(float, default=0.0),
        "x": Input("*rows, hidden_size", default=None),
        **dict.fromkeys(("x_bias", "x_weight"), Input("hidden_size", default=None)),
        "x_eps": Scalar(float, default=1e-6),
        "out": Output("*rows, hidden_size"),
    },
    requires={"eps >= 0 and x_eps >= 0": "eps and x_eps must not be negative: {eps} and {x_eps}"},
    cases="ds_models.ops.cases.serving:ADD_RMS_NORM",
)
GATED_ACTIVATION = Op(
    "gated_activation",
    _gated_activation,
    {
        **dict.fromkeys(("gate", "up"), Input("*rows, inner_size")),
        "activation": Scalar(str, default="silu"),
        **dict.fromkeys(("gate_bias", "up_bias"), Input("inner_size", default=None)),
        "out": Output("*rows, inner_size"),
    },
    requires=KNOWN_ACTIVATION,
    cases="ds_models.ops.cases.serving:GATED_ACTIVATION",
)
SIGMOID_GATE = Op(
    "sigmoid_gate",
    _sigmoid_gate,
    {"x": InPlace("*rows, size"), "gate": Input("*rows, gates")},
    requires={"gates in (1, size)": "a row of {size} cannot have {gates} gates"},
    cases="ds_models.ops.cases.serving:SIGMOID_GATE",
)
