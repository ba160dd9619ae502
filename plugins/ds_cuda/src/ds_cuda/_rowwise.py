"""Launches RMSNorm and the gated activation."""

from __future__ import annotations

import triton
from torch import Tensor

from ds_cuda._inference import BLOCK, norm_shape
from ds_cuda._kernels import activation as activation_kernels
from ds_cuda._kernels import rms_norm
from ds_cuda._launch import DTYPE_CODES, on_device, stored_or_none


def add_rms_norm(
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
    rows, hidden_size = out.shape
    block, warps = norm_shape(hidden_size)
    with on_device(out.device):
        rms_norm.add_rms_norm[(rows,)](
            *map(stored_or_none, (residual, weight, x, x_bias, x_weight, out)),
            *(hidden_size, eps, x_eps, offset),
            DTYPE=DTYPE_CODES[out.dtype],
            BLOCK=block,
            num_warps=warps,
        )


def gated_activation(
    gate: Tensor,
    up: Tensor,
    activation: str,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    out: Tensor,
) -> None:
    rows, inner_size = out.shape
    with on_device(out.device):
        activation_kernels.gated_activation[rows, triton.cdiv(inner_size, BLOCK)](
            *map(stored_or_none, (gate, up, gate_bias, up_bias, out)),
            inner_size,
            DTYPE=DTYPE_CODES[out.dtype],
            ACTIVATION=activation,
            BLOCK=BLOCK,
        )
