"""Telling whether a fused forward would skip anything but transformers' and torch's own code."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ds_accel.methods import Method
from ds_accel.tensors import FLOATS
from ds_train import _internals

# transformers wraps some of its functions with Hugging Face's `kernels`, where that is installed.
_AUTHORS = ("transformers.", "torch.nn.", "kernels.")


class FusedMethod(Method):
    """A `forward` that goes back to the class's own wherever it could not give the same result."""

    is_optional = True

    @property
    def __signature__(self) -> inspect.Signature:
        """The Trainer and `generate` choose their arguments by it."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if has_stock_code(module):
            result = self.run(module, *args, **kwargs)
            if result is not None:
                return result
        return type(module).forward(module, *args, **kwargs)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Returns None, before it has called anything, to leave the call to the class."""
        raise NotImplementedError


def has_stock_code(module: nn.Module) -> bool:
    # torch 2.11 cannot compile a call that takes a module as a constant.
    return bool(_is_stock_class(type(module), hasattr(module, "head_dim")))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_stock_class(kind: type[nn.Module], is_attention: bool) -> bool:
    functions = [kind.forward]
    if is_attention:
        home = vars(sys.modules[kind.__module__])
        functions += [
            home[name] for name in ("apply_rotary_pos_emb", "rotate_half") if name in home
        ]
    return all(map(_is_stock, functions))


def _is_stock(function: Any) -> bool:
    """By where its code was written, since a wrapper copies the `__module__` of what it wraps."""
    if isinstance(function, nn.Module):
        function = type(function).forward
    return inspect.isfunction(function) and function.__globals__["__name__"].startswith(_AUTHORS)


def has_hooks(module: nn.Module) -> bool:
    return any(not hasattr(hook, "may_be_skipped") for hook in _internals.call_hooks(module))


def can_be_skipped(module: nn.Module) -> bool:
    """Whether its call would do nothing but what its class is known to do."""
    return not has_hooks(module) and "forward" not in vars(module) and has_stock_code(module)


def is_bare_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and module.bias is None
        and suits_kernels(module.weight)
        and can_be_skipped(module)
    )


def suits_kernels(*tensors: Tensor) -> bool:
    """Not float64, and not sharded, quantized or on the meta device."""
    return all(
        type(x) in (Tensor, nn.Parameter) and x.dtype in FLOATS and not x.is_meta for x in tensors
    )


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply it."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
