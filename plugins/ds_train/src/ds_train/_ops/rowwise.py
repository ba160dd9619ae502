"""RMSNorm, rotary positions and the gated activation, which take each token by itself."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_train._ops import wide

_GELU_FACTOR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()


def _rms_norm_forward(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    """Divide each row by its root mean square, and multiply it by `weight`."""
    out.copy_(wide(x) * _inverse_rms(x, eps) * weight)


def _rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_weight: Tensor | None, grad_x: Tensor
) -> None:
    """The gradient of `rms_norm_forward`'s `x`. That of its weight is added to `grad_weight`."""
    scale = _inverse_rms(x, eps)
    unit, scaled = wide(x) * scale, wide(grad) * weight
    grad_x.copy_((scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * scale)
    if grad_weight is not None:
        grad_weight.add_((grad * unit).sum(0))


def _rotate_heads(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, out: Tensor) -> None:
    """Rotary positions over the halves of each head's first `rotary_dim` elements.

    With halves `a` and `b`, they become `(a, b) * cos + (-b, a) * sin`, and the rest are copied.
    The transposed map is the backward pass. One table may serve the whole batch.
    """
    size, half = cos.shape[-1], cos.shape[-1] // 2
    part, cos, sin = wide(x[..., :size]), cos[:, :, None], sin[:, :, None]
    signs = torch.where(torch.arange(size, device=x.device) < half, -1, 1)
    crossed = (
        (part * sin * signs).roll(half, -1) if transposed else part.roll(half, -1) * sin * signs
    )
    out[..., :size], out[..., size:] = part * cos + crossed, x[..., size:]


def _gate(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The activation, which is x times a sigmoid, and its slope."""
    inner, inner_slope = x, torch.ones_like(x)
    if activation == "gelu_tanh":
        inner = _GELU_FACTOR * x * (1 + _GELU_CUBIC * x * x)
        inner_slope = _GELU_FACTOR * (1 + 3 * _GELU_CUBIC * x * x)
    share = inner.sigmoid()
    return x * share, share + x * share * (1 - share) * inner_slope


def _gated_forward(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    """`activation(gate) * up`, with `silu` or `gelu_tanh`."""
    out.copy_(_gate(wide(gate), activation)[0] * up)


def _gated_backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    out: Tensor,
) -> None:
    """The gradients of `gated_forward`'s inputs, and its result again, which need not be saved."""
    activated, slope = _gate(wide(gate), activation)
    grad_gate.copy_(slope * grad * up)
    grad_up.copy_(activated * grad)
    out.copy_(activated * up)


_HIDDEN, _INNER, _HEADS = (
    "*rows, hidden_size",
    "*rows, inner_size",
    "batch, tokens, heads, head_dim",
)
_NORM = {"x": Input(_HIDDEN), "weight": Input("hidden_size", torch.float32)}
_VALID_EPS = {"eps >= 0": "eps must not be negative, and is {eps}"}
_GATE = {"gate": Input(_INNER), "up": Input(_INNER)}
_KNOWN_ACTIVATION = {
    "activation in ('silu', 'gelu_tanh')": "activation must be silu or gelu_tanh, not {activation}"
}

RMS_NORM_FORWARD = Op(
    "rms_norm_forward",
    _rms_norm_forward,
    {**_NORM, "eps": Scalar(float), "out": Output(_HIDDEN)},
    requires=_VALID_EPS,
    cases="ds_train._ops.cases:RMS_NORM",
)
RMS_NORM_BACKWARD = Op(
    "rms_norm_backward",
    _rms_norm_backward,
    {
        "grad": Input(_HIDDEN),
        **_NORM,
        "eps": Scalar(float),
        "grad_weight": InPlace("hidden_size", torch.float32, default=None),
        "grad_x": Output(_HIDDEN),
    },
    requires=_VALID_EPS,
    cases="ds_train._ops.cases:RMS_NORM_BACKWARD",
)
ROTATE_HEADS = Op(
    "rotate_heads",
    _rotate_heads,
    {
        "x": Input(_HEADS),
        **dict.fromkeys(("cos", "sin"), Input("tables, tokens, rotary_dim", torch.float32)),
        "transposed": Scalar(bool, default=False),
        "out": Output(_HEADS),
    },
    requires={
        "tables in (1, batch)": "cos has {tables} tables for a batch of {batch}",
        "rotary_dim % 2 == 0 and rotary_dim <= head_dim": (
            "rotary_dim must be even and at most {head_dim}, not {rotary_dim}"
        ),
    },
    cases="ds_train._ops.cases:ROTATE_HEADS",
)
GATED_FORWARD = Op(
    "gated_forward",
    _gated_forward,
    {**_GATE, "activation": Scalar(str, default="silu"), "out": Output(_INNER)},
    requires=_KNOWN_ACTIVATION,
    cases="ds_train._ops.cases:GATED",
)
GATED_BACKWARD = Op(
    "gated_backward",
    _gated_backward,
    {
        "grad": Input(_INNER),
        **_GATE,
        "activation": Scalar(str, default="silu"),
        **dict.fromkeys(("grad_gate", "grad_up", "out"), Output(_INNER)),
    },
    requires=_KNOWN_ACTIVATION,
    cases="ds_train._ops.cases:GATED",
)
