"""`fuse`: fused forward and backward passes for a transformers decoder."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch
from torch import nn

import ds_accel
from ds_accel import FallbackWarning
from ds_accel.contracts import selected_kernel
from ds_accel.methods import guard_copies
from ds_train import _internals

_Model = TypeVar("_Model", bound=nn.Module)

_FAMILIES = {  # transformers' package for each, and what its classes' names begin with
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "phi3": "Phi3",
    "gemma3": "Gemma3",
}
_HEAD = "ForCausalLM"
_PARTS = {
    (f"transformers.models.{package}.modeling_{package}", prefix + part): part
    for package, prefix in _FAMILIES.items()
    for part in ("RMSNorm", "MLP", "Attention", _HEAD)
}


def fuse(model: _Model, *, fast_bf16: bool = True) -> _Model:
    """Give a Llama, Mistral, Qwen2, Qwen3, Phi-3 or Gemma 3 fused forward and backward passes.

    The model is changed in place and returned. It keeps its classes, parameters and state dict,
    and may be inside a wrapper such as peft's. A part with replaced code is left as it is.
    For the whole process, it switches on the accelerator's `cache_memory` and `fast_bf16`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse() takes a torch.nn.Module, not {type(model).__name__}")
    if not _parts(model):
        raise TypeError(
            f"{type(model).__name__} has no layers of a transformers model that can be fused: "
            + ", ".join(_FAMILIES)
        )
    if left := _install(model):
        more = f" and {len(left) - 1} more" * (len(left) > 1)
        message = f"fuse() leaves parts whose code has been replaced: {left[0] or 'the loss'}{more}"
        message += ". prepare() and the Trainer replace some, so call it before them"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    if fast_bf16:
        ds_accel.get_accelerator().fast_bf16()
    return model


def fuse_if_possible(model: nn.Module, device: torch.device) -> str | None:
    """For callers that fuse by default. Returns the kernels' name, or None if it does not."""
    if not _parts(model):
        return None
    kernel = selected_kernel("rms_norm_forward", device, torch.float32)
    if kernel == "reference":  # which would be slower than the model's own code
        return None
    _install(model)
    return kernel


def _parts(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """FSDP and users subclass the whole model. A subclass of a layer may differ in any way."""
    return [
        (name, module, part)
        for name, module in model.named_modules()
        for kind in type(module).__mro__
        if (part := _PARTS.get((kind.__module__, kind.__name__)))
        and (kind is type(module) or part == _HEAD)
    ]


def _install(model: nn.Module) -> list[str]:
    """Returns the names of the parts that were left."""
    _internals.check_hook_tables(model)
    from ds_train._fuse import head, layers, stock

    # Otherwise every step would fault in its activations and largest gradients anew.
    ds_accel.get_accelerator().cache_memory()
    methods = {"RMSNorm": layers.FusedNorm, "MLP": layers.FusedMlp}
    methods |= {"Attention": layers.FusedAttention, _HEAD: head.FusedLanguageModel}
    left = []
    for name, module, part in _parts(model):
        if "forward" not in vars(module) and stock.has_stock_code(module):
            vars(module)["forward"] = methods[part](module)
            guard_copies(module)
        elif not isinstance(vars(module).get("forward"), stock.FusedMethod):
            left.append(name)
    return left
