"""Every private name of torch and transformers that this package uses."""

from __future__ import annotations

from typing import Any

from torch import nn

from ds_accel.private_api import missing

# If `to()` stops calling this, the old weights are freed at the next forward pass instead.
APPLY = "_apply"
STOPPING_CRITERIA = "_get_stopping_criteria"

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MEMBER_TABLES = ("_modules", "_parameters")
IMPLEMENTATIONS = {"attention": "_attn_implementation", "experts": "_experts_implementation"}
_GLOBAL_HOOK_TABLES = ("_global_forward_hooks", "_global_forward_pre_hooks")


def tables(module: nn.Module, names: tuple[str, ...]) -> list[dict[Any, Any]]:
    """The module's own dictionaries. Nothing public shows its hooks."""
    for name in names:
        if name not in vars(module):
            raise missing(f"torch.nn.Module.{name}", "ds_infer.accelerate")
    return [vars(module)[name] for name in names]


def global_hook_tables() -> list[dict[Any, Any]]:
    for name in _GLOBAL_HOOK_TABLES:
        if not hasattr(nn.modules.module, name):
            raise missing(f"torch.nn.modules.module.{name}", "ds_infer.accelerate")
    return [getattr(nn.modules.module, name) for name in _GLOBAL_HOOK_TABLES]


def check_generate(model: Any) -> None:
    if hasattr(model, "generate") and not hasattr(type(model), STOPPING_CRITERIA):
        raise missing(f"transformers.GenerationMixin.{STOPPING_CRITERIA}", "tensor parallelism")
