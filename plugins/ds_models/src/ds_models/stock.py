"""Telling whether fused kernels would skip anything but a model's own stock code."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import typing
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.utils.generic import ModelOutput

from ds_accel.methods import Method
from ds_models import _internals

# The ops' name for each activation of transformers that they compute
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
}
ACTIVATION_CLASSES = {type(ACT2FN[name]): kind for name, kind in ACTIVATIONS.items()}
IMPLEMENTATIONS = _internals.IMPLEMENTATIONS  # the config's attribute for each part
# Names under which transformers computes the plain thing. One that a user registers may not.
_PLAIN = {
    "attention": ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/flash"),
    "experts": ("eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe"),
}
# transformers wraps some of its functions with Hugging Face's `kernels`, where that is installed.
_AUTHORS = ("transformers.", "torch.nn.", "kernels.", "ds_models.formats.")

_HELPERS = re.compile(
    r"apply_rotary\w*|rotate_half|repeat_kv|create_\w*mask|build_alibi\w*"
    r"|causal_conv1d\w*|\w*gated_delta_rule|l2norm|apply_mask_to_padding_states"
)
hook_tables = _internals.hook_tables


def activation_of(module: nn.Module) -> str | None:
    is_blooms = type(module).__name__ == "BloomGelu"
    return "gelu_tanh" if is_blooms else ACTIVATION_CLASSES.get(type(module))


def eps_name(norm: nn.Module) -> str:
    return "variance_epsilon" if hasattr(norm, "variance_epsilon") else "eps"


def is_lookup(embedding: Any) -> bool:
    """Whether it only takes rows of its weight, times any `embed_scale`."""
    kind = type(embedding)
    is_scaled = kind.__name__.endswith("ScaledWordEmbedding") and is_stock(kind.forward)
    is_own = "forward" not in vars(embedding) or has_optional_forward(embedding)
    return (kind is nn.Embedding or is_scaled) and is_own and embedding.max_norm is None


def is_plain(part: str, implementation: str | None) -> bool:
    return implementation is None or implementation.startswith(_PLAIN[part])


def author_of(function: Any) -> str:
    """Where its code was written. A wrapper copies the `__module__` of what it wraps."""
    if isinstance(function, nn.Module):
        function = type(function).forward
    return function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""


def is_stock(function: Any, home: str = "") -> bool:
    """`home` is the module that defines the family."""
    author = author_of(function)
    return author.startswith(_AUTHORS) or author == home != ""


def code_in(home: str) -> tuple[Any, ...]:
    """All that a patch of the family's module would replace."""
    members = *vars(sys.modules[home]).values(), *torch_functions()
    return tuple(getattr(member, "forward", member) for member in members if callable(member))


def torch_functions() -> list[Any]:
    """Those of torch's that fused kernels stand in for, and that libraries replace."""
    return [getattr(nn.functional, name) for name in ("scaled_dot_product_attention", "linear")]


def patched_helpers(home: str) -> list[str]:
    """A trial pass cannot vouch for these, as a patch may change only long sequences."""
    members = vars(sys.modules[home]).items()
    return [name for name, f in members if _HELPERS.fullmatch(name) and not is_stock(f, home)]


def has_optional_forward(module: nn.Module) -> bool:
    """Such as the one that fused training gave it."""
    forward = vars(module).get("forward")
    return isinstance(forward, Method) and forward.is_optional


def has_hub_forward(module: nn.Module) -> bool:
    """One from Hugging Face's `kernels`, which computes what the class's own does."""
    return _internals.HUB_KERNEL in vars(module)


def switch_off_hub_kernels(model: nn.Module) -> None:
    """While they are on, `train()` and `eval()` reset the `forward` of each module that has one."""
    for whole in filter(lambda module: getattr(module, "use_kernels", False), model.modules()):
        replaced = (each for each in whole.modules() if "forward" in vars(each))
        kept = {each: each.forward for each in replaced if not has_hub_forward(each)}
        whole.use_kernels = False  # type: ignore[assignment]
        for module, forward in kept.items():
            vars(module)["forward"] = forward


def by_name(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call. Families take their positional ones in different orders."""
    names = positional_names(type(module)) if arguments else ()
    named = dict(zip(names, arguments, strict=False))
    if len(named) < len(arguments) or named.keys() & options.keys():
        raise TypeError(f"forward takes {', '.join(names)}, once each")
    return named | options


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def positional_names(kind: Any) -> tuple[str, ...]:
    parameters = list(_signature(kind.forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)


def output_class(kind: Any, default: type) -> Any:
    """What the class's `forward` says that it returns."""
    return _returned_by(kind.forward) or default


@functools.cache
def _returned_by(forward: Any) -> type | None:
    returned = _signature(forward).return_annotation
    choices = (each for each in (returned, *typing.get_args(returned)) if inspect.isclass(each))
    return next((each for each in choices if issubclass(each, ModelOutput)), None)


_signature = functools.cache(inspect.signature)
