"""Saving and restoring what torch's state dict would drop or round."""

# These functions are the optimizer's own, kept apart from its step.
# ruff: noqa: SLF001

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from ds_train._onebit import checks

if TYPE_CHECKING:
    from ds_train._onebit.base import CompressedOptimizer

KEY = "compression"
ERRORS = ("worker_error", "server_error")


def describe(optimizer: CompressedOptimizer) -> dict[str, Any]:
    backend = optimizer._backend
    return {
        "kind": optimizer._KIND,
        "step": optimizer._steps,
        "schedule": _schedule(optimizer),
        "rank": backend.rank,
        "world_size": backend.size,
        **dict(zip(ERRORS, optimizer._errors or (), strict=False)),
    }


def load(
    optimizer: CompressedOptimizer, saved: StateDict, load_groups: Callable[[StateDict], None]
) -> None:
    """Bad state raises before anything changes."""
    own, backend, params = saved.get(KEY, {}), optimizer._backend, optimizer._params()
    if own.get("kind") != optimizer._KIND:
        theirs = own.get("kind", f"an optimizer with no {KEY!r} entry")
        raise ValueError(f"the state is that of {theirs}, not of {optimizer._KIND}")
    sizes = [
        [len(g["params"]) for g in each] for each in (saved["param_groups"], optimizer.param_groups)
    ]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the state has groups of {sizes[0]} parameters, not {sizes[1]}")
    for group in saved["param_groups"]:
        checks.check_group(group)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = {
        index: _placed(saved["state"][key], params[index], index)
        for index, key in enumerate(keys)
        if saved["state"].get(key)
    }
    errors = [own[name] for name in ERRORS if name in own]
    count = sum(params[index].numel() for index in states)
    if errors and (own["rank"], own["world_size"]) != (backend.rank, backend.size):
        warnings.warn(
            f"the state is from rank {own['rank']} of {own['world_size']}, and this is rank "
            f"{backend.rank} of {backend.size}, so its error buffers are reset",
            stacklevel=4,
        )
        errors = []
    if errors and [e.shape for e in errors] != [(count,), (backend._chunks(count)[backend.rank],)]:
        raise ValueError("the state's error buffers do not fit its parameters")

    if own["schedule"] != (schedule := _schedule(optimizer)):
        message = f"the state was saved under {own['schedule']}, and goes on under {schedule}"
        warnings.warn(message, stacklevel=4)

    load_groups({"state": {}, "param_groups": saved["param_groups"]})
    optimizer.state.update({params[index]: state for index, state in states.items()})
    optimizer._steps, optimizer._slots = own["step"], {}
    optimizer._lay_out(list(states))
    copies = [_copy_for(params[0], error) for error in errors]
    optimizer._errors = (copies[0], copies[1]) if copies else None


def _schedule(optimizer: CompressedOptimizer) -> dict[str, int]:
    return {name: getattr(optimizer, name) for name in optimizer._SCHEDULE}


def _placed(state: dict[str, Any], param: Tensor, index: int) -> dict[str, Any]:
    for name in {"step", "variance_step", "momentum", "exp_avg_sq"} - state.keys():
        raise ValueError(f"the state of parameter {index} has no {name}")
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape not in (param.shape, ()):
            raise ValueError(
                f"the {name} of parameter {index} has shape {tuple(value.shape)}, "
                f"not {tuple(param.shape)}"
            )
    return {
        name: _copy_for(param, value) if isinstance(value, Tensor) else value
        for name, value in state.items()
        if name != "master" or param.dtype != torch.float32
    }


def _copy_for(param: Tensor, tensor: Tensor) -> Tensor:
    return tensor.to(param.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
