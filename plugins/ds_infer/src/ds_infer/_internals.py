"""Every private name of torch and transformers that this package uses."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ds_accel.private_api import missing

# If `to()` stops calling this, the old weights are freed at the next forward pass instead.
APPLY = "_apply"
STOPPING_CRITERIA = "_get_stopping_criteria"

_MEMBER_TABLES = ("_modules", "_parameters", "_buffers")


def member_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The module's own dictionaries, which are the quickest to watch."""
    for name in _MEMBER_TABLES:
        if name not in vars(module):
            raise missing(f"torch.nn.Module.{name}", "ds_infer.accelerate")
    return [vars(module)[name] for name in _MEMBER_TABLES]


def version(tensor: Tensor) -> int:
    """It rises with each edit in place. A tensor made in inference mode has none."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def check_generate(model: Any) -> None:
    if hasattr(model, "generate") and not hasattr(type(model), STOPPING_CRITERIA):
        raise missing(f"transformers.GenerationMixin.{STOPPING_CRITERIA}", "tensor parallelism")
