"""The gated activation, and the mixture of experts."""

from __future__ import annotations

from torch import Tensor

from ds_cpu._kernels.linear import multiplies_pairs
from ds_cpu._native import DTYPE_CODES, Bound, Native


def gated_activation(
    native: Native,
    gate: Tensor,
    up: Tensor,
    activation: str,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    out: Tensor,
) -> Bound:
    rows, inner_size = gate.shape
    return native.gated_activation(
        gate=gate,
        up=up,
        gate_bias=gate_bias,
        up_bias=up_bias,
        out=out,
        dtype=DTYPE_CODES[gate.dtype],
        is_gelu=activation == "gelu_tanh",
        rows=rows,
        inner_size=inner_size,
        input_stride=inner_size,
    )


def top_k_routing(
    native: Native, logits: Tensor, top_k: int, renormalize: bool, chosen: Tensor, shares: Tensor
) -> Bound:
    rows, experts = logits.shape
    return native.top_k_routing(
        logits=logits,
        chosen=chosen,
        shares=shares,
        dtype=DTYPE_CODES[logits.dtype],
        rows=rows,
        experts=experts,
        top_k=top_k,
        renormalize=renormalize,
    )


def gated_experts(
    native: Native,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> Bound:
    (rows, top_k), (experts, hidden_size, inner_size) = chosen.shape, down.shape
    return native.gated_experts(
        x=x,
        gate_up=gate_up,
        down=down,
        gate_up_scales=None,
        down_scales=None,
        chosen=chosen,
        shares=shares,
        out=out,
        dtype=DTYPE_CODES[x.dtype],
        bits=0,
        may_pair=multiplies_pairs(native.variant),
        may_dot=False,
        is_gelu=activation == "gelu_tanh",
        rows=rows,
        top_k=top_k,
        experts=experts,
        hidden_size=hidden_size,
        inner_size=inner_size,
    )
