"""The short causal convolution of recurrent layers, forward and backward."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.ops import wide
from ds_models.ops.sequences import SLOTS, STARTS, gradients, scan

MAX_WIDTH = 16  # kernels keep a window on the stack, or in registers


def _advance(
    activated: bool, x: Tensor, weight: Tensor, bias: Tensor, rows: slice, state: Tensor
) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([state[1:], x[rows]])
    result = (inputs.unfold(0, len(state), 1) * weight).sum(2) + bias
    return silu(result) if activated else result, inputs[-len(state) :]


def _or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    return wide(weight.new_zeros(len(weight)) if bias is None else bias)


def _causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activated: bool,
    starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    states: Tensor,
    out: Tensor,
) -> None:
    """Each channel's last `width` inputs times its weights, plus `bias`; with `activated`, SiLU.

    Sequence `i` has the tokens from `starts[i]` up to `starts[i + 1]`, and `starts` rises from 0 to
    `tokens`. One token in each is a step of decoding. A state is the last `width` inputs, oldest
    first. A sequence starts from the one in slot `sources[i]`, or from zeros if there is no such
    slot. The state after token `t` is saved in slot `targets[t]`, if there is one. A slot may be a
    sequence's source and its target, but no other sequence may use a slot that is written.
    """
    advance = partial(_advance, activated, wide(x), wide(weight), _or_zeros(bias, weight))
    out.copy_(scan(advance, starts, states, sources, targets))


def _causal_conv_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activated: bool,
    starts: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> None:
    """The gradients of `causal_conv`'s inputs, for sequences that start from zeros."""
    inputs = [x, weight, _or_zeros(bias, weight)]
    found = gradients(partial(_advance, activated), inputs, starts, weight.shape[::-1], grad)
    for target, gradient in zip((grad_x, grad_weight, grad_bias), found, strict=True):
        target.copy_(gradient)


_TOKENS = "tokens, channels"
_INPUTS: dict[str, Input | Scalar] = {
    "x": Input(_TOKENS),
    "weight": Input("channels, width"),
    "bias": Input("channels", default=None),
    "activated": Scalar(bool),
    **STARTS,
}
_REQUIRES = {f"0 < width <= {MAX_WIDTH}": f"width must be from 1 to {MAX_WIDTH}, not {{width}}"}

CAUSAL_CONV = Op(
    "causal_conv",
    _causal_conv,
    {
        **_INPUTS,
        **SLOTS,
        "states": InPlace("slots, width, channels", torch.float32, contiguous=True),
        "out": Output(_TOKENS),
    },
    requires=_REQUIRES,
    cases="ds_models.ops.cases.recurrent:CAUSAL_CONV",
)
CAUSAL_CONV_BACKWARD = Op(
    "causal_conv_backward",
    _causal_conv_backward,
    {
        "grad": Input(_TOKENS),
        **_INPUTS,
        "grad_x": Output(_TOKENS),
        "grad_weight": Output("channels, width", torch.float32),
        "grad_bias": Output("channels", torch.float32),
    },
    requires=_REQUIRES,
    cases="ds_models.ops.cases.recurrent:CAUSAL_CONV_BACKWARD",
)
