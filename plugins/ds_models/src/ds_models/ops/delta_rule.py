"""The gated delta rule, forward and backward."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ds_accel.contracts import InPlace, Input, Op, Output, Scalar
from ds_models.ops import wide
from ds_models.ops.sequences import SLOTS, STARTS, gradients, scan

MAX_KEY_DIM = 256  # kernels keep a strip of the state in the nearest cache, or in registers


def log_decay(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -wide(a_log).exp() * softplus(wide(a) + dt_bias)


def _advance(
    qkv: Tensor, log_decays: Tensor, betas: Tensor, rows: slice, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A whole chunk at once: its deltas solve a triangular system."""
    heads, key_dim, value_dim = state.shape
    value = qkv[rows, -heads * value_dim :].unflatten(1, (heads, -1)).transpose(0, 1)
    pairs = qkv[rows, : -heads * value_dim].unflatten(1, (2, -1, key_dim)).movedim(0, 2)
    units = pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    query, key = units.repeat_interleave(heads // units.shape[1], 1)
    beta, own, state = betas[rows].T[..., None], log_decays[rows].T[..., None], state.to(qkv.dtype)
    # Summed from each token on, since a difference of two long sums would lose the short spans.
    spans = own.expand(-1, -1, own.shape[1]).tril(-1).cumsum(1)
    between, since_start = spans.exp().tril(), own.cumsum(1).exp()
    system, missed = beta * between * (key @ key.mT), beta * (value - since_start * (key @ state))
    delta = torch.linalg.solve_triangular(system, missed, upper=False, unitriangular=True)
    result = since_start * (query @ state) + (between * (query @ key.mT)) @ delta
    state = since_start[:, -1:] * state + (between[:, -1:] * key.mT) @ delta
    return result.transpose(0, 1) / math.sqrt(key_dim), state


def _gated_delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    states: Tensor,
    out: Tensor,
) -> None:
    """Linear attention whose state `S` decays, and is corrected towards each token's value.

    A row of `qkv` has the queries, the keys and then the values. Neighbouring heads share a query
    and a key, each of which is divided by `sqrt(its sum of squares + 1e-6)`. At each token:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(key, sigmoid(b) * (value - key @ S))
        out = query @ S / sqrt(key_dim)

    `starts`, `sources`, `targets` and `states` are as in `causal_conv`.
    """
    advance = partial(_advance, wide(qkv), log_decay(a, a_log, dt_bias), wide(b).sigmoid())
    out.copy_(scan(advance, starts, states, sources, targets))


def _gated_delta_rule_backward(
    grad: Tensor,
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    starts: Tensor,
    grad_qkv: Tensor,
    grad_log_decay: Tensor,
    grad_beta: Tensor,
) -> None:
    """The gradients of `qkv`, of the decay's logarithm, and of `sigmoid(b)`.

    Every sequence starts from zeros. The states are computed again.
    """
    inputs = [qkv, log_decay(a, a_log, dt_bias), wide(b).sigmoid()]
    found = gradients(_advance, inputs, starts, (len(a_log), key_dim, value_dim), grad)
    for target, gradient in zip((grad_qkv, grad_log_decay, grad_beta), found, strict=True):
        target.copy_(gradient)


_QKV, _GATES = "tokens, 2 * key_heads * key_dim + heads * value_dim", "tokens, heads"
_VALUES = "tokens, heads, value_dim"
_INPUTS: dict[str, Input | Scalar] = {
    "qkv": Input(_QKV),
    **dict.fromkeys(("a", "b"), Input(_GATES)),
    **dict.fromkeys(("a_log", "dt_bias"), Input("heads", ("dtype", torch.float32))),
    **dict.fromkeys(("key_heads", "key_dim", "value_dim"), Scalar(int)),
    **STARTS,
}
_REQUIRES = {
    "key_heads > 0 and heads % key_heads == 0": "{heads} heads cannot share {key_heads} key heads",
    f"0 < key_dim <= {MAX_KEY_DIM}": f"key_dim must be from 1 to {MAX_KEY_DIM}, not {{key_dim}}",
}

GATED_DELTA_RULE = Op(
    "gated_delta_rule",
    _gated_delta_rule,
    {
        **_INPUTS,
        **SLOTS,
        "states": InPlace("slots, heads, key_dim, value_dim", torch.float32, contiguous=True),
        "out": Output(_VALUES, torch.float32),
    },
    requires=_REQUIRES,
    cases="ds_models.ops.cases.recurrent:GATED_DELTA_RULE",
)
GATED_DELTA_RULE_BACKWARD = Op(
    "gated_delta_rule_backward",
    _gated_delta_rule_backward,
    {
        "grad": Input(_VALUES),
        **_INPUTS,
        "grad_qkv": Output(_QKV),
        **dict.fromkeys(("grad_log_decay", "grad_beta"), Output(_GATES, torch.float32)),
    },
    requires=_REQUIRES,
    cases="ds_models.ops.cases.recurrent:GATED_DELTA_RULE_BACKWARD",
)
