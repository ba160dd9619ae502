"""Facts about a tensor's memory that decide whether a kernel may use its raw pointer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

address_of: Callable[[Tensor], int] = Tensor.data_ptr


def check_plain(tensor: object, what: str) -> None:
    """Raise unless this is an ordinary strided tensor with its memory in place."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{what} is a {kind} tensor; only dense tensors are supported")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{what} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no values")
    if tensor.numel() and not tensor._is_zerotensor():
        needed = tensor.storage_offset() + _span(tensor)
        if tensor.untyped_storage().nbytes() < needed * tensor.element_size():
            raise ValueError(f"the memory of {what} has been freed")


def check_writable(tensor: Tensor, what: str) -> None:
    reach = 1
    for stride, size in _steps(tensor):
        if stride < reach and tensor.numel():
            raise ValueError(f"{what} has elements that share memory, so it cannot be updated")
        reach += stride * (size - 1)
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{what} was made in inference mode, so it cannot be updated")


def check_disjoint(named: Iterable[tuple[Tensor, str]]) -> None:
    """Raise if two dense tensors overlap. (Strided ones may interleave, which is harmless.)"""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes, what)
        for tensor, what in named
        if tensor.numel() and is_dense(tensor)
    )
    for (device, start, size, first), (other, begin, _, second) in pairwise(spans):
        if device == other and begin < start + size:
            raise ValueError(f"{first} and {second} share memory; list each tensor once")


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in _steps(tensor):
        if stride != expected:
            return False
        expected *= size
    return True


def lies_like(tensor: Tensor, model: Tensor) -> bool:
    """Whether raw memory holds this tensor's values in the order of the dense `model`."""
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return False
    return tensor.stride() == model.stride() or all(
        ours == theirs or size == 1
        for ours, theirs, size in zip(tensor.stride(), model.stride(), model.shape, strict=True)
    )


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that tensors have the type, dtype, device, shape and strides that these have."""
    # The compiler's C++ guard is five times faster than asking each tensor from Python.
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    count = len(tensors)
    return lambda *others: len(others) == count and bool(guards.check(*others))


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _steps(tensor))
