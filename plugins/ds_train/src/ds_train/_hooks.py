"""Hooks into backward passes and optimizer steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.optim import Optimizer

NO_BACKWARD = -1

# Optimizers whose ranks' weights may differ until `synchronize()`, in the order of their making
drifting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
# For each prepared model, the names of the parameters that were trainable in some step
trained: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def synchronize_weights(model: nn.Module) -> None:
    """Before the weights are stored. Every rank calls it."""
    ours = set(model.parameters()) if drifting else set()
    for optimizer in list(drifting):
        if any(param in ours for group in optimizer.param_groups for param in group["params"]):
            optimizer.synchronize()


def weakly(method: Callable[..., object], *first: object) -> Callable[..., None]:
    """A hook that does not keep the method's owner alive: the collector cannot see into a graph."""
    reference = weakref.WeakMethod(method)

    def hook(*arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(*first, *arguments)

    return hook


def accumulator(param: Tensor) -> Node:
    """The node that adds to `param.grad`. While it is held, it outlasts freezing and thawing."""
    trainable = param.requires_grad
    with torch.enable_grad():
        node = get_gradient_edge(param.requires_grad_()).node
    param.requires_grad_(trainable)
    return node


def before_update(optimizer: Optimizer, callback: Callable[[], object]) -> None:
    """Call back once a step's gradients are complete, which with a closure is after it."""

    def hook(_: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            callback()
            return None

        def completed() -> Any:
            loss = closure()
            callback()
            return loss

        return args[:1], {**kwargs, "closure": completed}

    optimizer.register_step_pre_hook(hook)
