"""Gated experts through `torch.ops.hpu.mixture_of_experts.fused_weights`."""

from __future__ import annotations

import math
import warnings

import torch
from habana_frameworks.torch.utils.internal import is_lazy
from torch import Tensor
from torch.nn.functional import gelu

from ds_accel import FallbackWarning

_OUTPUTS_FIRST = True  # the weights lie as a linear layer's do, which the op calls permuted


def gated_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    last = len(down) - 1
    routes = chosen.clamp(0, last).long()  # the op does not check them
    if activation == "silu":
        if not is_lazy():  # there, an expert that a row names twice gets only one of its shares
            shares = (shares[:, None] * (routes[:, None] == routes[..., None])).sum(2)
        weights = gate_up.unbind(), down.unbind()
        mixed = torch.ops.hpu.mixture_of_experts.fused_weights(
            x, routes, shares.to(x.dtype), *weights, _OUTPUTS_FIRST, activation, 0, last
        )
    else:
        message = "Gaudi's fused experts have no tanh GELU, so every expert takes every token"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        mixed = _with_tanh_gelu(x, gate_up, down, routes, shares)
    out.copy_(mixed.where((routes == chosen).all(1, keepdim=True), math.nan))


def _with_tanh_gelu(
    x: Tensor, gate_up: Tensor, down: Tensor, routes: Tensor, shares: Tensor
) -> Tensor:
    """The reference picks out each expert's tokens, and would compile for each count of them."""
    total = torch.zeros_like(x, dtype=torch.float32)
    by_expert = shares.new_zeros(len(x), len(down)).scatter_add(1, routes, shares).split(1, 1)
    for first, second, share in zip(gate_up, down, by_expert, strict=True):
        gate, up = (x @ first.T).float().chunk(2, 1)
        result = (gelu(gate, approximate="tanh") * up).to(x.dtype) @ second.T
        total += (result * share).where(share != 0, 0)  # one that is not chosen may overflow
    return total
