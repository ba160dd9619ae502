"""Creating, gathering and loading the per-parameter state of Adam."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ds_accel.ops._adam_contract import HALF_DTYPES, AdamTensors, state_dtype
from ds_accel.optim._sharding import local

State = dict[str, Any]

MASTER = "master"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_LIKE_PARAM = (*_MOMENTS, "max_exp_avg_sq", MASTER)


def gather(
    params: Sequence[Tensor], grads: Sequence[Tensor], states: Sequence[State], amsgrad: bool
) -> AdamTensors:
    """The op's view of a group. Raises KeyError if some state is missing."""

    def column(key: str) -> list[Tensor]:
        return list(map(itemgetter(key), states))

    return AdamTensors(
        params,
        grads,
        column("exp_avg"),
        column("exp_avg_sq"),
        column("step"),
        [state.get(MASTER) for state in states],
        column("max_exp_avg_sq") if amsgrad else (),
    )


def completed(param: Tensor, state: Mapping[str, Any], amsgrad: bool, on_host: bool) -> State:
    """A copy of `state` with what is missing created, in the dtype and on the device needed now."""
    home = _home(param, on_host)
    result = dict(state)
    result["step"] = _step_on(home, state.get("step", 0.0))
    for key in (*_MOMENTS, "max_exp_avg_sq") if amsgrad else _MOMENTS:
        if key not in state:
            result[key] = _like(param, home, None)
    if param.dtype not in HALF_DTYPES:
        result.pop(MASTER, None)
    elif MASTER not in state:
        result[MASTER] = _like(param, home, param)
    for key in _LIKE_PARAM:
        value = result.get(key)
        if (
            isinstance(value, Tensor)
            and value.shape == param.shape
            and not _suits(value, param, home)
        ):
            result[key] = _like(param, home, value)
    return result


def loaded(
    param: Tensor, saved: Mapping[str, Any], current: Mapping[str, Any], what: str, on_host: bool
) -> State:
    """Saved state made this parameter's own: checked, unshared and laid out like it."""
    if not saved:
        return {}
    missing = [key for key in ("step", *_MOMENTS) if key not in saved]
    if missing:
        raise ValueError(f"the saved state of {what} has no {', '.join(missing)}; is it Adam's?")
    result, home = dict(saved), _home(param, on_host)
    result["step"] = _step_on(home, saved["step"]).clone()
    if not float(result["step"]) >= 0:
        raise ValueError(f"the saved step of {what} is {float(result['step'])}")
    for key in _LIKE_PARAM:
        value = saved.get(key)
        if key not in saved or value is current.get(key):
            continue
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"the saved {key} of {what} is {found}, not {tuple(param.shape)}")
        if getattr(value, "placements", None) != getattr(param, "placements", None):
            raise ValueError(f"the saved {key} of {what} is not sharded as the parameter is")
        result[key] = _like(param, home, value)
    return result


def _home(param: Tensor, on_host: bool) -> torch.device:
    return torch.device("cpu") if on_host else param.device


def _suits(value: Tensor, param: Tensor, home: torch.device) -> bool:
    return value.dtype == state_dtype(param.dtype) and value.device == home


def _like(param: Tensor, home: torch.device, value: Tensor | None) -> Tensor:
    result = torch.zeros_like(param, dtype=state_dtype(param.dtype), device=home)
    if value is not None:
        local(result).copy_(local(value).detach())
    return result


def share_version_counter(fresh: Mapping[Tensor, State], current: Mapping[Tensor, State]) -> None:
    """Give the tensors that `fresh` adds to `current` one version counter between them.

    A step then bumps one counter rather than three for each parameter, which for small tensors
    is an eighth of its time. Memory stays unshared, so saving and freeing work as usual.
    """
    roots: dict[torch.device, Tensor] = {}
    for param, state in fresh.items():
        for key in ("step", *_LIKE_PARAM):
            value = state.get(key)
            if type(value) is Tensor and not value.is_inference():
                root = roots.setdefault(value.device, value)
                if value is not current.get(param, {}).get(key):
                    state[key] = root.detach()
                    state[key].data = value


def _step_on(device: torch.device, step: Any) -> Tensor:
    tensor = torch.as_tensor(step, dtype=torch.float32, device=device)
    return tensor.reshape(()) if tensor.ndim and tensor.numel() == 1 else tensor
