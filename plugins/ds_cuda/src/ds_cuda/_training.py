"""Launches the ops of fused training."""

from __future__ import annotations

import triton
from torch import Tensor

from ds_cuda._inference import BLOCK, norm_shape
from ds_cuda._kernels import cross_entropy
from ds_cuda._kernels import training as kernels
from ds_cuda._launch import DTYPE_CODES, on_device, stored, stored_or_none
from ds_cuda._rowwise import gated_activation

_NORM_PROGRAMS = 1024  # enough to fill any GPU; each writes a row of partial sums
_NORM_ROWS = 4  # the fewest for each program


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    rows, hidden_size = x.shape
    block, warps = norm_shape(hidden_size)
    with on_device(x.device):
        kernels.rms_norm_forward[(rows,)](
            *(stored(x), weight, stored(out), hidden_size, eps),
            DTYPE=DTYPE_CODES[x.dtype],
            BLOCK=block,
            num_warps=warps,
        )


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_weight: Tensor | None, grad_x: Tensor
) -> None:
    rows, hidden_size = x.shape
    block, warps = norm_shape(hidden_size)
    programs = min(_NORM_PROGRAMS, triton.cdiv(rows, _NORM_ROWS))
    partials = None if grad_weight is None else weight.new_empty(programs, hidden_size)
    with on_device(x.device):
        kernels.rms_norm_backward[(programs,)](
            *map(stored_or_none, (grad, x, weight, partials, grad_x)),
            *(rows, hidden_size, eps),
            DTYPE=DTYPE_CODES[x.dtype],
            BLOCK=block,
            num_warps=warps,
        )
    if grad_weight is not None and partials is not None:
        grad_weight.add_(partials.sum(0))


def rotate_heads(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, out: Tensor) -> None:
    batch, tokens, heads, head_dim = x.shape
    with on_device(x.device):
        kernels.rotate_heads[batch * tokens, triton.cdiv(heads * head_dim, BLOCK)](
            *map(stored, (x, cos, sin, out)),
            *(len(cos) * tokens, heads * head_dim, head_dim, cos.shape[2]),
            DTYPE=DTYPE_CODES[x.dtype],
            TRANSPOSED=transposed,
            BLOCK=BLOCK,
        )


def gated_forward(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    gated_activation(gate, up, activation, None, None, out)


def gated_backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    out: Tensor,
) -> None:
    rows, inner_size = out.shape
    with on_device(out.device):
        kernels.gated_backward[rows, triton.cdiv(inner_size, BLOCK)](
            *map(stored, (grad, gate, up, grad_gate, grad_up, out)),
            inner_size,
            DTYPE=DTYPE_CODES[out.dtype],
            ACTIVATION=activation,
            BLOCK=BLOCK,
        )


def cross_entropy_forward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, chosen: Tensor
) -> None:
    rows, columns = logits.shape
    with on_device(logits.device):
        cross_entropy.cross_entropy_forward[(rows,)](
            *(stored(logits), labels, log_sums, chosen, columns, first, softcap),
            DTYPE=DTYPE_CODES[logits.dtype],
            CAPPED=softcap > 0,
            BLOCK=BLOCK,
        )


def cross_entropy_backward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, grads: Tensor
) -> None:
    rows, columns = logits.shape
    with on_device(logits.device):
        cross_entropy.cross_entropy_backward[rows, triton.cdiv(columns, BLOCK)](
            *(stored(logits), labels, log_sums, grads, columns, first, softcap),
            DTYPE=DTYPE_CODES[logits.dtype],
            CAPPED=softcap > 0,
            BLOCK=BLOCK,
        )
