"""What the fronts of the inference ops share.

Their kernels get contiguous, non-empty tensors on one device, and return nothing. Floats are of the
request's dtype unless a contract says float32. Arithmetic is float32, and a result is rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ds_accel.ops._layout import FLOATS, check_like, check_plain, contiguous_values

Kernel = Callable[..., None]


def leading(tensor: Tensor, what: str, ndim: int | None = None) -> Tensor:
    """Checks the operand that sets the shape, device and dtype, and returns it contiguous."""
    check_plain(tensor, what)
    if tensor.ndim != ndim and (ndim or not tensor.ndim):
        raise ValueError(f"{what} has {tensor.ndim} dimensions, not {ndim or 'at least 1'}")
    return operand(tensor, what, tensor.shape, tensor, *FLOATS)


def operand(
    tensor: Tensor, what: str, shape: Sequence[int], like: Tensor, *dtypes: torch.dtype
) -> Tensor:
    """Checks a tensor, by default for the dtype of `like`, and returns it contiguous."""
    check_like(tensor, what, tuple(shape), like.device, dtypes or (like.dtype,))
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{what} requires a gradient, which this op lacks; use torch.no_grad()")
    return contiguous_values(tensor)


def rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])
