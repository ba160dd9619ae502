"""RMSNorm and rotary positions, through the bridge's fused ops.

They only ever see fp32. In 16 bits the norm would round the inverse RMS that its backward pass
reads, and the rotation, which takes one dtype, would round the cosines and sines.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.contracts import op_named

_HALVES = 0  # the rotary mode; 1 rotates neighbours
_IN_STAGES, _ANY_SHAPE = True, 0  # the bridge's defaults for the norm's backward pass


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
    if x is not None:
        residual.add_(_normed(_biased(x, x_bias), x_weight, x_eps, offset))
    out.copy_(_normed(residual, weight, eps, offset))


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, grad_weight: Tensor | None, grad_x: Tensor
) -> None:
    grads, inputs = grad.float()[None], x.float()[None]
    _, inverse_rms = torch.ops.hpu.rms_norm(inputs, weight, eps)
    of_x, of_weight = torch.ops.hpu.rms_norm_backward(
        grads, inputs, weight, inverse_rms, _IN_STAGES, _ANY_SHAPE
    )
    grad_x.copy_(of_x[0])
    if grad_weight is not None:
        grad_weight.add_(of_weight)


def rotate_heads(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, out: Tensor) -> None:
    cos, sin = (table.expand(len(x), -1, -1).flatten(0, 1) for table in (cos, sin))
    out.copy_(_rotated(x.flatten(0, 1).float(), cos, sin, transposed).view(out.shape))


def rotate_and_store(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rotary_dim: int,
    rotation: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    value_weight: Tensor | None,
    eps: float,
    offset: float,
    parts: int,
    out: Tensor,
) -> None:
    def finish(part: int, x: Tensor | None, bias: Tensor | None, weight: Tensor | None) -> object:
        if x is None:
            return None
        x = _normed(_biased(x, bias).chunk(parts, 2)[part % parts], weight, eps, offset)
        return x if rotation is None or part == 2 else _rotated(x, rotation[0], rotation[1], False)

    finished = (
        finish(0, query, query_bias, query_weight),
        finish(1, key, key_bias, key_weight),
        finish(2, value, value_bias, value_weight),
    )
    # With no rotation, biases or norms left, the reference only stores.
    store = op_named("rotate_and_store").reference
    store(*finished, keys, values, slots, 0, *[None] * 7, eps, offset, 1, out)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.float() if bias is None else x.float() + bias.float()


def _normed(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    if weight is None:
        return x
    gamma = weight.float() + offset if offset else weight.float()
    normed: Tensor = torch.ops.hpu.rms_norm(x.contiguous()[None], gamma, eps)[0]
    return normed[0]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """`x` is [token, head, element]. The op rotates all of what it is given."""
    if not (size := cos.shape[1]):
        return x
    hpu = torch.ops.hpu
    op = hpu.rotary_pos_embedding_backward if transposed else hpu.rotary_pos_embedding
    operands = (each.contiguous() for each in (x[..., :size], sin[:, None], cos[:, None]))
    rotated: Tensor = op(*operands, None, 0, _HALVES)
    return rotated if size == x.shape[2] else torch.cat([rotated, x[..., size:]], 2)
