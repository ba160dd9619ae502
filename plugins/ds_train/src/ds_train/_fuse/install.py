"""`fuse`: finding the parts of a model that have fused forwards."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import GenerationMixin

import ds_accel
from ds_accel import FallbackWarning
from ds_accel.contracts import selected_kernel
from ds_accel.methods import guard_copies
from ds_models import families
from ds_models.stock import hook_tables, is_lookup, switch_off_hub_kernels
from ds_models.trial import require_own_result
from ds_train._fuse import int8, layers, recurrent
from ds_train._fuse.embedding import FusedEmbedding
from ds_train._fuse.head import FusedLanguageModel
from ds_train._fuse.packing import PackedModel
from ds_train._fuse.stock import OPS, FusedMethod, has_kernels, has_stock_code

_Model = TypeVar("_Model", bound=nn.Module)
_Part = tuple[str, Any, type[FusedMethod]]  # its name, the module and what it is given
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def fuse(model: _Model, *, matmul: str | None = None, fast_bf16: bool = True) -> _Model:
    """Give a model of a family in `ds-accel models` fused forward and backward passes.

    The model is changed in place and returned. It keeps its classes, parameters and state dict,
    and may be inside a wrapper such as peft's. A part with replaced code is left as it is.
    As it comes to need them, it switches on the accelerator's `cache_memory` and `fast_bf16`.
    With `matmul="int8"`, passes that compute gradients round the operands of the layers' products.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse() takes a torch.nn.Module, not {type(model).__name__}")
    if not (parts := list(_parts(model))):
        raise TypeError(
            f"{type(model).__name__} has no layers of a transformers model that can be fused: "
            + families.names()
        )
    int8.check(matmul)
    _check(parts)
    switch_off_hub_kernels(model)
    if left := _install(parts, fast_bf16):
        more = f" and {len(left) - 1} more" * (len(left) > 1)
        message = f"fuse() leaves parts whose code has been replaced: {left[0] or 'the loss'}{more}"
        message += ". prepare() and the Trainer replace some, so call it before them"
        warnings.warn(message, FallbackWarning, stacklevel=2)
    (int8.install if matmul else int8.remove)(model)
    if fast_bf16 and any(param.dtype == torch.bfloat16 for param in model.parameters()):
        ds_accel.get_accelerator().fast_bf16()
    return model


def fuse_if_possible(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """For callers that fuse by default. Returns the kernels' names, or None if it does not."""
    served = [part for part in OPS if has_kernels(part, device, dtype)]
    parts = [p for p in _parts(model) if "loss" in served or p[2] is not FusedLanguageModel]
    if not (served and parts):
        return None
    try:
        _check(parts)
    except ValueError as error:
        warnings.warn(f"the model is not fused: {error}", FallbackWarning, stacklevel=2)
        return None
    switch_off_hub_kernels(model)
    _install(parts, fast_bf16=False)
    return ", ".join(sorted({selected_kernel(OPS[part][0], device, dtype) for part in served}))


def _parts(model: nn.Module) -> Iterator[_Part]:
    """FSDP and users subclass the whole model. A subclass of a layer may differ in any way."""
    for name, module in model.named_modules():
        kind = type(module)
        if families.decoder_of(module):
            if module is module.base_model:
                yield name, module, PackedModel
            elif _head_class(kind):
                yield name, module, FusedLanguageModel
                embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
                if is_lookup(embedding) and embedding.weight is getattr(head, "weight", None):
                    yield f"{name}'s embedding", embedding, FusedEmbedding
        elif (family := families.of_class(kind)) and kind.__module__ == family.home:
            if "Vision" in kind.__name__ or "Audio" in kind.__name__:  # a tower's
                continue
            methods: dict[str, Any] = {
                "RMSNorm": layers.FusedNorm,
                "Attention": family.positions != "alibi" and layers.FusedAttention,
                "MLP": family.gated and layers.FusedMlp,
                "Experts": layers.FusedExperts,
                "GatedDeltaNet": family.recurrent and recurrent.FusedDeltaRule,
                "ShortConv": family.recurrent and recurrent.FusedShortConv,
            }
            for ending, method in methods.items():
                if method and kind.__name__.endswith(ending):
                    yield name, module, method


def _head_class(kind: type) -> type | None:
    found = (each for each in reversed(kind.__mro__) if each.__name__.endswith(_HEADS))
    return next((each for each in found if issubclass(each, GenerationMixin)), None)


def _check(parts: list[_Part]) -> None:
    hook_tables(parts[0][1], ("forward", "backward"))
    tried = set()
    for _, module, _ in parts:
        if (found := families.decoder_of(module)) and found[0] not in tried:
            base, family = found
            tried.add(base)
            has_own_head = module.base_model is base and has_stock_code(module)
            kind = (has_own_head and _head_class(type(module))) or family.base_class
            require_own_result(kind, base.config, family, _install_on_trial)


def _install_on_trial(model: nn.Module) -> None:
    _install([part for part in _parts(model) if part[2] is not PackedModel], fast_bf16=False)


def _install(parts: list[_Part], fast_bf16: bool) -> list[str]:
    """Returns the names of the parts that were left."""
    left = []
    for name, module, method in parts:
        if "forward" not in vars(module) and has_stock_code(module):
            module.forward = method(module)
            guard_copies(module)
        elif not isinstance(vars(module).get("forward"), FusedMethod):
            left.append(name)
        if isinstance(forward := vars(module).get("forward"), PackedModel):
            forward.wants_fast_bf16 = fast_bf16
    return left
