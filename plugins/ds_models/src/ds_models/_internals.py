"""Every private name of torch and transformers that this package uses."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
from torch import nn

from ds_accel.private_api import find, missing

HUB_KERNEL = "_kernel_repo"  # on a module whose `forward` Hugging Face's `kernels` has replaced
IMPLEMENTATIONS = {"attention": "_attn_implementation", "experts": "_experts_implementation"}
CONVERT = find("torch:ops.aten._to_copy.default")  # the operator under `to`
pytree = find("torch.utils._pytree")
NO_TORCH_FUNCTION: Any = find("torch._C:_disabled_torch_function_impl")
wrapper_tensor = find("torch:Tensor._make_wrapper_subclass")


def is_called_for_peft_targets() -> bool:
    """Whether the caller's own caller is peft, looking for its `target_parameters`."""
    frame = sys._getframe(2)
    converts = frame.f_globals.get("__name__") == "peft.utils.transformers_weight_conversion"
    return converts or frame.f_code.co_name == "_inject_parameters"


def is_inside_peft(function: str) -> bool:
    """Whether one of peft's functions of this name is among the callers."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function)
    return any(frame.f_globals.get("__name__", "").startswith("peft.utils.") for frame in frames)


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that one of torch's operators changes."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return list(pytree.tree_leaves([given.get(name) for name in written]))


def hook_tables(module: nn.Module | None, passes: tuple[str, ...]) -> list[dict[Any, Any]]:
    """A module's hooks, or with None those for all modules. Nothing public shows them."""
    owner, prefix = (nn.modules.module, "_global") if module is None else (module, "")
    try:
        return [getattr(owner, f"{prefix}_{p}{pre}_hooks") for p in passes for pre in ("", "_pre")]
    except AttributeError as error:
        raise missing(f"torch.nn.Module's {error.name}", "fusing") from None


def kept_in_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the names of the tensors that `from_pretrained` would not round."""
    return list(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else []


def may_be_missing(model: Any) -> list[str]:
    return list(getattr(model, "_keys_to_ignore_on_load_missing", None) or [])


def recompute_buffers(model: Any) -> None:
    """As `from_pretrained` does, since tables that were built in 16 bits are less exact."""
    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if module._non_persistent_buffers_set and not has_weights:
            model._init_weights(module)


def mark_loaded(tensor: Any) -> None:
    """Or a transformers model that is built around this one would draw it anew."""
    tensor._is_hf_initialized = True
