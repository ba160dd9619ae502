"""Launches the kernels of recurrent layers. Nothing here depends on the values in a tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ds_cuda._kernels import convolution, delta_rule
from ds_cuda._launch import Given, by_name, launch, power_of_two

CONV_TILE = {"ROWS": 32, "COLUMNS": 32}


def delta_tile(key_dim: int, has_tf32: bool) -> dict[str, Any]:
    """Three products in tf32 are as exact as one in fp32, but need more shared memory."""
    depth = max(16, power_of_two(key_dim))
    tile = {"PRECISION": "ieee", "COLUMNS": 16}
    if has_tf32 and depth <= 128:
        tile = {"PRECISION": "tf32x3", "COLUMNS": 32}
    return {**tile, "DEPTH": depth, "num_warps": 8, "num_stages": 1}


@by_name("causal_conv")
def causal_conv(a: Given) -> None:
    grid = a.sequences, cdiv(a.channels, CONV_TILE["COLUMNS"])
    launch(convolution.causal_conv, grid, a, **CONV_TILE)


@by_name("causal_conv_backward")
def causal_conv_backward(a: Given) -> None:
    a.sequences = a.bounds - 1
    grid = a.sequences, cdiv(a.channels, CONV_TILE["COLUMNS"])
    a.slopes = _floats(a.x, *a.x.shape)
    a.partials = _floats(a.x, a.sequences, a.width + 1, a.channels)
    launch(convolution.causal_conv_backward, grid, a, TAPS=power_of_two(a.width + 1), **CONV_TILE)
    totals = a.partials.sum(0)
    a.grad_weight.copy_(totals[:-1].T)
    a.grad_bias.copy_(totals[-1])


@by_name("gated_delta_rule")
def gated_delta_rule(a: Given) -> None:
    grid, settings = _delta_settings(a)
    launch(delta_rule.gated_delta_rule, grid, a, **settings)


@by_name("gated_delta_rule_backward")
def gated_delta_rule_backward(a: Given) -> None:
    a.sequences = a.bounds - 1
    grid, settings = _delta_settings(a)
    a.slots = a.tokens // delta_rule.CHUNK.value + a.sequences
    a.states = _floats(a.qkv, a.slots, a.heads, a.key_dim, a.value_dim)
    launch(delta_rule.gated_delta_rule, grid, a, sources=None, targets=None, out=None, **settings)
    a.key_parts = _floats(
        a.qkv, a.tokens, a.key_heads, a.heads // a.key_heads * grid[2], 2, a.key_dim
    )
    a.gate_parts = _floats(a.qkv, a.tokens, a.heads, grid[2], 2)
    launch(delta_rule.gated_delta_rule_backward, grid, a, **settings)
    for target, parts in zip((a.grad_log_decay, a.grad_beta), a.gate_parts.unbind(3), strict=True):
        torch.sum(parts, 2, out=target)
    slopes, size = a.key_parts.sum(2).transpose(1, 2), 2 * a.key_heads * a.key_dim
    pairs = a.qkv[:, :size].float().view(slopes.shape)
    factors = (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    along = (slopes * pairs).sum(3, keepdim=True) * factors.square()
    a.grad_qkv[:, :size] = ((slopes - pairs * along) * factors).flatten(1)


def _delta_settings(a: Given) -> tuple[tuple[int, int, int], dict[str, Any]]:
    is_nvidia = a.qkv.is_cuda and not torch.version.hip
    tile = delta_tile(
        a.key_dim, is_nvidia and torch.cuda.get_device_capability(a.qkv.device)[0] >= 8
    )
    dtypes = {"a_log_dtype": a.a_log.dtype, "dt_bias_dtype": a.dt_bias.dtype}
    grid = a.sequences, a.heads, cdiv(a.value_dim, tile["COLUMNS"])
    return grid, {**tile, **dtypes, "scale": a.key_dim**-0.5}


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
