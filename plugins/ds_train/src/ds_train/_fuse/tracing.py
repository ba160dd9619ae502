"""What autograd and `torch.compile` must know of our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def traceable(
    shapes: Callable[..., Any], reads_values: bool = False
) -> Callable[[_Function], _Function]:
    """`shapes` takes the same arguments, and returns empty results.

    The function is a torch operator only while compiling, since that costs time at each call.
    One that reads a tensor's values on the host must be kept out of captured graphs.
    """

    def decorate(function: _Function) -> _Function:
        name = f"ds_train::{function.__name__.lstrip('_')}"
        tags = [torch.Tag.cudagraph_unsafe] * reads_values
        operator = torch.library.custom_op(name, function, mutates_args=(), tags=tags)
        operator.register_fake(shapes)

        def run(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*arguments)

        return cast(_Function, run)

    return decorate


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` can silently leave a term out of a second derivative."""

    def checked(ctx: Any, *grads: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a fused model has no second derivative, so create_graph must be off"
            )
        return backward(ctx, *grads)

    return checked


def like(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Kernels write contiguous results, whatever the layout of their inputs."""
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)
