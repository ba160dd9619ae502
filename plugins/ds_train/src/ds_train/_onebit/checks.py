"""What the 1-bit optimizers refuse."""

from __future__ import annotations

import gc
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ds_accel import DsAccelError
from ds_train import _internals

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SHARDED = "1-bit optimizers need whole parameters and state on every rank, so not ZeRO stages 1-3"


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_range(name: str, value: Any, limit: float = math.inf) -> None:
    if not 0 <= float(value) < limit:
        raise ValueError(f"{name} must be in [0, {limit}), not {value}")


def check_group(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        check_range(name, group[name])
    beta1, beta2 = group["betas"]
    check_range("beta1", beta1, 1)
    check_range("beta2", beta2, 1)
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"1-bit optimizers have no {name}")
    for name in ("freeze_step", "var_freeze_step", "max_grad_norm"):
        if name in group:
            raise ValueError(f"{name} spans all groups: give it to the optimizer")


def check_params(params: Sequence[Tensor]) -> None:
    for param in params:
        if hasattr(param, "placements") or "ds_id" in vars(param) or _internals.is_flattened(param):
            raise ValueError(f"a parameter is sharded; {_SHARDED}")
        if param.dtype not in _DTYPES:
            raise TypeError(f"a parameter is {param.dtype}, not float32, bfloat16 or float16")
        if param.is_meta or param.layout != torch.strided:
            raise ValueError("parameters must be dense, and not on the meta device")
        if param.device != params[0].device:
            raise ValueError(f"parameters are on both {params[0].device} and {param.device}")
    if len(set(params)) < len(params):
        raise ValueError("a parameter is listed twice")


def refuse_partitioning() -> None:
    """Inside ZeroRedundancyOptimizer, ranks would mix up unrelated parameters of one shape."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").endswith("zero_redundancy_optimizer"):
            raise ValueError(_SHARDED)
        frame = frame.f_back


def refuse_swapped(params: Sequence[Tensor], adopted: Sequence[Tensor]) -> None:
    """DeepSpeed's ZeRO puts each rank's own shard in place of the parameters."""
    if list(map(id, params)) != list(map(id, adopted)):
        raise DsAccelError(f"the optimizer's parameters have been replaced; {_SHARDED}")


def refuse_ddp(params: Sequence[Tensor]) -> None:
    """DDP leaves no mark on parameters, so this searches the heap. Call it sparingly."""
    ours = set(params)
    for found in gc.get_objects():
        if issubclass(type(found), DistributedDataParallel) and ours & set(found.parameters()):
            raise DsAccelError(
                "the model is wrapped in DistributedDataParallel, which has already sent whole "
                "gradients; train the plain model, without it or ds_train.prepare"
            )
