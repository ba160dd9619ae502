"""When a fused forward may stand in for a module's own."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ds_accel.contracts import op_named
from ds_accel.methods import Method
from ds_accel.tensors import FLOATS
from ds_models import families, stock
from ds_models.formats.modules import QuantizedLinear

OPS = {
    "norm": ("add_rms_norm", "rms_norm_backward"),
    "gate": ("gated_activation", "gated_backward"),
    "rotation": ("rotate_heads",),
    "attention": ("attention_forward", "attention_backward"),
    "varlen attention": ("varlen_attention_forward", "varlen_attention_backward"),
    "convolution": ("causal_conv", "causal_conv_backward"),
    "delta rule": ("gated_delta_rule", "gated_delta_rule_backward"),
    "loss": ("cross_entropy_forward", "cross_entropy_backward"),
}
_PASSES = ("forward", "backward")


class FusedMethod(Method):
    """A `forward` that goes back to the class's own wherever it could not give the same result."""

    is_optional = True
    in_int8 = False  # whether it was given `matmul="int8"`

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.learn(type(module))

    def learn(self, kind: Any) -> None:
        """What follows from the class is not stored with a model."""
        self.family: Any = families.of_class(kind)
        self.learned: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("family", "learned")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.learn(type(self.module))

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
        return self.own(module, *args, **kwargs)

    def own(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Returns None, before it has called anything, to leave the call to the class."""
        raise NotImplementedError


def has_stock_code(module: nn.Module) -> bool:
    # torch 2.11 cannot compile a call that takes a module as a constant.
    return bool(
        _is_stock_class(
            type(module), hasattr(module, "head_dim"), hasattr(module, "conv_kernel_size")
        )
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_stock_class(kind: Any, is_attention: bool, is_recurrent: bool) -> bool:
    home = _home_of(kind)
    if not stock.is_stock(kind.forward, home):
        return False
    if is_recurrent and home and stock.patched_helpers(home):
        return False
    members = vars(sys.modules[home]) if is_attention and home else {}
    helpers = [members[name] for name in ("apply_rotary_pos_emb", "rotate_half") if name in members]
    # A helper from another of transformers' models has the same name, and other results.
    return all(stock.author_of(helper).startswith((home, "kernels.")) for helper in helpers)


@functools.cache
def _home_of(kind: type) -> str:
    family = families.of_class(kind)
    return family.home if family else ""


def has_hooks(module: nn.Module) -> bool:
    tables = (*stock.hook_tables(module, _PASSES), *stock.hook_tables(None, _PASSES))
    return any(not hasattr(hook, "may_be_skipped") for table in tables for hook in table.values())


def can_be_skipped(module: nn.Module) -> bool:
    """Whether its call would do nothing but what its class is known to do."""
    return not has_hooks(module) and "forward" not in vars(module) and has_stock_code(module)


def is_bare_linear(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and module.bias is None
        and suits_kernels(module.weight)
        and (can_be_skipped(module) or (has_int8_forward(module) and not has_hooks(module)))
    )


def has_int8_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, FusedMethod) and forward.in_int8 and has_stock_code(module)


def is_bare_quantized(module: nn.Module) -> bool:
    return type(module) is QuantizedLinear and module.bias is None and can_be_skipped(module)


def suits_kernels(*tensors: Tensor) -> bool:
    """Not float64, and not sharded, quantized or on the meta device."""
    return all(
        type(x) in (Tensor, nn.Parameter) and x.dtype in FLOATS and not x.is_meta for x in tensors
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(part: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Without them, the model's own code is faster than an op's reference."""
    return all(op_named(name).has_kernel(device, dtype) for name in OPS[part])


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which torch would multiply it."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
