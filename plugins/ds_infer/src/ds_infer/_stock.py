"""The fused path calls none of the blocks' modules, so each must be what it seems."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from ds_accel.methods import Method
from ds_infer import _internals
from ds_infer._families import HOW_TO_MERGE, Family
from ds_infer._quantized import QuantizedExperts, QuantizedLinear, QuantizedModule
from ds_infer._watch import Settings

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The ops' name for each activation of transformers that they compute
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
}
_ACTIVATION_CLASSES = {type(ACT2FN[name]): kind for name, kind in ACTIVATIONS.items()}

# Names under which transformers computes the plain thing. One that a user registers may not.
_IMPLEMENTATIONS = {
    "attention": ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/flash"),
    "experts": ("eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe"),
}


def check_config(config: Any, family: Family, settings: Settings) -> None:
    """Raises for any setting whose result the fused path would not give."""
    if settings.read(config, "is_heterogeneous"):
        raise ValueError("per_layer_config is not supported")
    if config.num_hidden_layers < 1:
        raise ValueError("the model has no layers")
    for name, computed in {"is_causal": True, **family.fixed}.items():
        if (value := settings.read(config, name)) not in (None, computed):
            raise ValueError(f"{name}={value} is not supported")
    for part, plain in _IMPLEMENTATIONS.items():
        value = settings.read(config, _internals.IMPLEMENTATIONS[part])
        if value is not None and not value.startswith(plain):
            raise ValueError(f"the {part} implementation {value!r} is not supported")
    if getattr(config, "slow_but_exact", False) and config.pretraining_tp > 1:
        raise ValueError("slow_but_exact is not supported: transformers drops biases with it")
    for name in ("hidden_activation", "hidden_act", "activation_function"):
        if (value := getattr(config, name, None)) is not None:
            if not computes(family, ACTIVATIONS.get(value)):
                raise ValueError(f"{name}={value!r} is not supported")
            break


def computes(family: Family, activation: str | None) -> bool:
    return activation == "gelu_tanh" or (activation == "silu" and family.gated)


def activation_of(module: nn.Module) -> str | None:
    is_blooms = type(module).__name__ == "BloomGelu"
    return "gelu_tanh" if is_blooms else _ACTIVATION_CLASSES.get(type(module))


def check_module(name: str, module: nn.Module, family: Family, home: str) -> None:
    """`home` is the Python module in which transformers defines the model."""
    kind = type(module)
    known: tuple[type, ...] = (
        family.linear,
        nn.LayerNorm,
        nn.Dropout,
        nn.ModuleList,
        *_ACTIVATION_CLASSES,
    )
    known += (QuantizedLinear, QuantizedExperts)
    if kind not in known and kind.__module__ != home:
        skipped = f"{kind.__name__}, which fused kernels would skip"
        if kind.__module__.startswith("peft."):
            raise TypeError(f"{name} is peft's {skipped}; {HOW_TO_MERGE}")
        advice = "" if kind.__module__.startswith("torch.") else "; if it is an adapter, merge it"
        raise TypeError(f"{name} is a {skipped}{advice}")
    if not _is_stock(kind.forward):
        raise ValueError(f"{kind.__name__}.forward is replaced, which fused kernels would skip")
    hooks = _internals.tables(module, _internals.HOOK_TABLES)
    is_replaced = "forward" in vars(module) and not has_optional_forward(module)
    if is_replaced or not all(_is_stock(h) for t in hooks for h in t.values()):
        raise ValueError(f"{name} has a hook or a replaced forward, which fused kernels would skip")


def has_optional_forward(module: nn.Module) -> bool:
    """Such as the one that fused training gave it."""
    forward = vars(module).get("forward")
    return isinstance(forward, Method) and forward.is_optional


def check_global_hooks() -> None:
    if any(_internals.global_hook_tables()):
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
        if name not in integers and param.dtype not in DTYPES:
            raise TypeError(f"{name} is {param.dtype}, not float32, bfloat16 or float16")
        if (param.dtype, param.device) != (integers.get(name, first.dtype), first.device):
            raise ValueError(
                f"{name} is {param.dtype} on {param.device}, "
                f"but the embedding is {first.dtype} on {first.device}"
            )


def _has_storage(param: nn.Parameter) -> bool:
    return param.layout == torch.strided and param.untyped_storage().nbytes() > 0


def _is_stock(function: object) -> bool:
    """By where its code was written, since a wrapper copies the `__module__` of what it wraps.

    transformers wraps its attention with Hugging Face's `kernels`, where that is installed.
    """
    written_in = function.__globals__["__name__"] if inspect.isfunction(function) else ""
    return written_in.startswith(("transformers.", "torch.nn.", "kernels.", "ds_infer._quantized"))
