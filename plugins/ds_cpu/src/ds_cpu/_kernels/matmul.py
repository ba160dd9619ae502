"""The native product beneath `fast_bf16`."""

from __future__ import annotations

from torch import Tensor

from ds_accel.tensors import any_freed, holds_values
from ds_cpu._native import Native


def suits(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """For bf16 tensors. Whatever is wrong with the others, torch will say."""
    tensors = [left, right] if bias is None else [left, right, bias]
    return (
        left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and (bias is None or bias.shape == right.shape[1:])
        and all(x.numel() and 1 in x.stride() and holds_values(x) for x in tensors)
        and not any_freed(tensors)
    )


def matmul(native: Native, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    out = left.new_empty(left.shape[0], right.shape[1])
    left_is_transposed, right_is_transposed = left.stride(1) != 1, right.stride(1) != 1
    native.matmul(
        left=left,
        right=right,
        bias=bias,
        out=out,
        rows=left.shape[0],
        columns=right.shape[1],
        depth=left.shape[1],
        left_pitch=left.stride(int(left_is_transposed)),
        right_pitch=right.stride(int(right_is_transposed)),
        left_is_transposed=left_is_transposed,
        right_is_transposed=right_is_transposed,
    )()
    return out
