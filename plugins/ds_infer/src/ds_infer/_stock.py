"""The fused path calls none of the blocks' modules, so each must be what it seems."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ds_accel.methods import Method
from ds_accel.tensors import FLOATS
from ds_infer._watch import Settings
from ds_models import Family, families, stock
from ds_models.formats.modules import QuantizedExperts, QuantizedLinear, QuantizedModule

_HOW_TO_MERGE = "merge the adapter first, as in accelerate(ds_models.load(folder))"
_KNOWN = (
    *(nn.Linear, Conv1D, nn.LayerNorm, nn.Dropout, nn.ModuleList, *stock.ACTIVATION_CLASSES),
    *(nn.Conv1d, nn.Identity, QuantizedLinear, QuantizedExperts),
)


def decoder_of(model: Any) -> tuple[Any, Family]:
    if type(model).__module__.startswith("peft."):
        raise TypeError(
            f"{type(model).__name__} has an adapter, which fused kernels would skip; "
            "save it and open its folder, or merge it first: accelerate(model.merge_and_unload())"
        )
    if type(model).__name__ == "OptimizedModule":
        raise TypeError("the model is compiled; call accelerate() first, and then torch.compile()")
    found = families.decoder_of(model)
    if found is None or type(found[0]) is not found[1].base_class:
        raise TypeError(
            f"{type(model).__name__} is not a transformers model of a supported type: "
            + families.names()
        )
    if type(model).__name__ == "GPT2DoubleHeadsModel":
        raise TypeError("GPT2DoubleHeadsModel is not supported")
    return found


def check_config(config: Any, family: Family, settings: Settings) -> None:
    """Raises for any setting whose result the fused path would not give."""
    if set(settings.read(config, "per_layer_attributes") or ()) - set(family.by_layer):
        raise ValueError("per_layer_config is not supported")
    if config.num_hidden_layers < 1:
        raise ValueError("the model has no layers")
    for name, computed in {"is_causal": True, **family.fixed}.items():
        if (value := settings.read(config, name)) not in (None, computed):
            raise ValueError(f"{name}={value} is not supported")
    for part, name in stock.IMPLEMENTATIONS.items():
        if not stock.is_plain(part, value := settings.read(config, name)):
            raise ValueError(f"the {part} implementation {value!r} is not supported")
    if getattr(config, "slow_but_exact", False) and config.pretraining_tp > 1:
        raise ValueError("slow_but_exact is not supported: transformers drops biases with it")
    for name in ("hidden_activation", "hidden_act", "activation_function"):
        if (value := getattr(config, name, None)) is not None:
            if not computes(family, stock.ACTIVATIONS.get(value)):
                raise ValueError(f"{name}={value!r} is not supported")
            break


def computes(family: Family, activation: str | None) -> bool:
    return activation == "gelu_tanh" or (activation == "silu" and family.gated)


def check_module(name: str, module: nn.Module, family: Family) -> None:
    kind = type(module)
    if kind not in _KNOWN and kind.__module__ != family.home:
        skipped = f"{kind.__name__}, which fused kernels would skip"
        if kind.__module__.startswith("peft."):
            raise TypeError(f"{name} is peft's {skipped}; {_HOW_TO_MERGE}")
        advice = "" if kind.__module__.startswith("torch.") else "; if it is an adapter, merge it"
        raise TypeError(f"{name} is a {skipped}{advice}")
    if not stock.is_stock(kind.forward, family.home):
        raise ValueError(f"{kind.__name__}.forward is replaced, which fused kernels would skip")
    check_hooks(name, module)


def check_hooks(name: str, module: nn.Module) -> None:
    hooks = stock.hook_tables(module, ("forward",))
    is_replaced = "forward" in vars(module) and not isinstance(module.forward, Method)
    is_replaced &= not stock.has_hub_forward(module)
    if is_replaced or not all(stock.is_stock(h) for t in hooks for h in t.values()):
        raise ValueError(f"{name} has a hook or a replaced forward, which fused kernels would skip")


def check_global_hooks() -> None:
    if any(stock.hook_tables(None, ("forward",))):
        raise ValueError(
            "a forward hook is registered for all modules; fused kernels would skip it"
        )


def check_parameters(model: Any) -> None:
    integers = {
        f"{path}.{name}": dtype
        for path, module in model.named_modules()
        if isinstance(module, QuantizedModule)
        for name, (_, dtype) in module.stored().items()
    }
    embedding = model.get_input_embeddings()
    first = embedding.like if isinstance(embedding, QuantizedModule) else embedding.weight
    for name, param in model.named_parameters():
        if type(param) is not nn.Parameter or param.is_meta or not _has_storage(param):
            raise ValueError(f"{name} is sharded, quantized or not loaded")
        if name in integers and param.dtype != integers[name]:
            raise TypeError(f"{name} is {param.dtype}, not {integers[name]}")
        if name not in integers and param.dtype not in FLOATS:
            raise TypeError(f"{name} is {param.dtype}, not float32, bfloat16 or float16")
        if (param.dtype, param.device) != (integers.get(name, first.dtype), first.device):
            raise ValueError(
                f"{name} is {param.dtype} on {param.device}, "
                f"but the embedding is {first.dtype} on {first.device}"
            )


def _has_storage(param: nn.Parameter) -> bool:
    return param.layout == torch.strided and param.untyped_storage().nbytes() > 0
