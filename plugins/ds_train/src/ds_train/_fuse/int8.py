"""`matmul="int8"`: the products of a decoder's float layers, in integer arithmetic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import ds_accel
from ds_accel import DsAccelError
from ds_accel.methods import guard_copies
from ds_models import families
from ds_models.formats.quantizing import quantized_in
from ds_models.ops.int8_matmul import INT8_MATMUL
from ds_train import _internals
from ds_train._fuse.functions import linear
from ds_train._fuse.stock import FusedMethod, has_int8_forward, product_dtype, suits_kernels


def check(matmul: object) -> None:
    if matmul not in (None, "int8"):
        raise ValueError(f'matmul must be "int8" or None, not {matmul!r}')
    accelerator = ds_accel.get_accelerator()
    if matmul and not INT8_MATMUL.has_kernel(accelerator.device(), torch.float32):
        raise DsAccelError(f"the {accelerator.name} device has no kernel for int8_matmul")


def install(model: nn.Module) -> None:
    """On the layers that quantizing would take. An adapter's own are small, and are left."""
    adapters = {
        module
        for each in model.modules()
        for name in getattr(each, "adapter_layer_names", ())
        if isinstance(held := getattr(each, name), nn.Module)
        for module in held.modules()
    }
    for base, family in {found for m in model.modules() if (found := families.decoder_of(m))}:
        for layer in getattr(base, family.layers):
            for module in {*quantized_in(layer, family)} - adapters:
                module = module.get_base_layer() if hasattr(module, "base_layer") else module  # type: ignore[operator]
                if hasattr(module, "bias") and "forward" not in vars(module):
                    module.forward = Int8Layer(module)
                    guard_copies(module)
                if isinstance(forward := vars(module).get("forward"), FusedMethod):
                    forward.in_int8 = True


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), Int8Layer):
            del vars(module)["forward"]
        elif isinstance(forward, FusedMethod):
            vars(forward).pop("in_int8", None)


def is_used_by(module: nn.Module) -> bool:
    """Only for gradients, so that evaluating and generating show the model as it will be saved.

    Reentrant checkpointing runs its first pass inside a custom function, without them.
    """
    if not has_int8_forward(module):
        return False
    return torch.is_grad_enabled() or (
        not torch.compiler.is_compiling() and _internals.is_inside_custom_function()
    )


class Int8Layer(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        (x,), bias = (*args, *kwargs.values()), module.bias
        weight = module.weight if isinstance(module, nn.Linear) else module.weight.T  # GPT-2's
        is_served = is_used_by(module) and suits_kernels(x, weight) and x.numel()
        if not is_served or product_dtype(x) != product_dtype(weight):
            return None
        out = linear(x, weight, in_int8=True)
        return out if bias is None else out + bias.to(out.dtype)
