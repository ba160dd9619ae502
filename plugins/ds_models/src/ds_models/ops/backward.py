"""The backward passes of the ops that take each token by itself, and rotary positions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.ops import wide
from ds_models.ops.rowwise import KNOWN_ACTIVATION, VALID_EPS

_GELU_FACTOR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_weight: Tensor | None, grad_x: Tensor
) -> None:
    """The gradient of an RMSNorm's input `x`. That of its weight is added to `grad_weight`.

    `weight` is what the norm scales by, with any offset added.
    """
    scale = (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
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


def _gated_backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    out: Tensor,
) -> None:
    """The gradients of `gated_activation`'s inputs, and its result, which need not be saved."""
    activated, slope = _gate(wide(gate), activation)
    grad_gate.copy_(slope * grad * up)
    grad_up.copy_(activated * grad)
    out.copy_(activated * up)


_HIDDEN, _INNER, _HEADS = (
    "*rows, hidden_size",
    "*rows, inner_size",
    "batch, tokens, heads, head_dim",
)

RMS_NORM_BACKWARD = Op(
    "rms_norm_backward",
    _rms_norm_backward,
    {
        "grad": Input(_HIDDEN),
        "x": Input(_HIDDEN),
        "weight": Input("hidden_size", torch.float32),
        "eps": Scalar(float),
        "grad_weight": InPlace("hidden_size", torch.float32, default=None),
        "grad_x": Output(_HIDDEN),
    },
    requires=VALID_EPS,
    cases="ds_models.ops.cases.training:RMS_NORM_BACKWARD",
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
    cases="ds_models.ops.cases.training:ROTATE_HEADS",
)
GATED_BACKWARD = Op(
    "gated_backward",
    _gated_backward,
    {
        **dict.fromkeys(("grad", "gate", "up"), Input(_INNER)),
        "activation": Scalar(str, default="silu"),
        **dict.fromkeys(("grad_gate", "grad_up", "out"), Output(_INNER)),
    },
    requires=KNOWN_ACTIVATION,
    cases="ds_models.ops.cases.training:GATED",
)
