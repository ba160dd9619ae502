"""Creating and loading one parameter's state, as its rule lays it out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ds_accel.optim._rule import MASTER, STEP, State, UpdateRule
from ds_accel.tensors import local_shard

Values = dict[str, Any]

_SMALL = 16384  # elements


def completed(
    rule: UpdateRule, param: Tensor, state: Mapping[str, Any], what: str, home: torch.device
) -> Values:
    """A copy of `state` with what is missing created, in the dtype and on the device needed now."""
    if rule.convert:
        state = rule.convert(param, state, what)
    result = {**state, STEP: _step_on(home, state.get(STEP, 0.0))}
    layout = rule.layout(param)
    missing = [key for key, kind in layout.items() if key not in state and not kind.optional]
    if missing and rule.is_encoded and STEP in state:
        raise ValueError(
            f"a parameter has taken steps but has no {missing[0]}, without which {rule.name} "
            "cannot read its state; clear all of that state to start it afresh"
        )
    if MASTER not in layout:
        result.pop(MASTER, None)
    for key, kind in layout.items():
        value: Any = state.get(key)
        wanted = kind.dtype_for(param), home
        if key not in state:
            result[key] = _new(rule, kind, param, home, param if key == MASTER else None)
        elif _fits(value, kind, param) and (value.dtype, value.device) != wanted:
            result[key] = _new(rule, kind, param, home, value)
    return result


def loaded(
    rule: UpdateRule, param: Tensor, given: Values, current: Values, what: str, home: torch.device
) -> Values:
    """Saved state made this parameter's own: checked, unshared and laid out like it."""
    if not given:
        return {}
    saved = rule.convert(param, given, what) if rule.convert else given
    layout = rule.layout(param)
    needed = (STEP, *(key for key, kind in layout.items() if not kind.optional))
    if missing := ", ".join(key for key in needed if key not in saved):
        raise ValueError(f"the saved state of {what} has no {missing}; is it {rule.name}'s?")
    result = {**saved, STEP: _step_on(home, saved[STEP]).clone()}
    if not float(result[STEP]) >= 0:
        raise ValueError(f"the saved step of {what} is {float(result[STEP])}")
    for key, value in saved.items():
        if key == STEP or value is current.get(key):
            continue
        if key in layout:
            value = check_saved(value, layout[key], param, f"the saved {key} of {what}")
            result[key] = _new(rule, layout[key], param, home, value)
        elif isinstance(value, Tensor):  # another rule may come to write it
            result[key] = value.detach().to(home, copy=True)
    return result


def check_saved(value: Any, kind: State, param: Tensor, what: str) -> Tensor:
    """Returns the value as a step takes it."""
    value, shape = kind.from_saved(value, param, what), _shape(kind, param)
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{what} is {found}, not {tuple(shape)}")
    if not _fits(value, kind, param):
        raise ValueError(f"{what} is {value.dtype}, not {kind.dtype_for(param)}")
    placements = None if kind.block else getattr(param, "placements", None)
    if getattr(value, "placements", None) != placements:
        raise ValueError(f"{what} is not sharded as the parameter is")
    return value


def for_saving(rule: UpdateRule, param: Tensor, state: Values) -> Values:
    kinds = rule.state
    return {k: kinds[k].for_saving(v, param) if k in kinds else v for k, v in state.items()}


def _shape(kind: State, param: Tensor) -> tuple[int, ...]:
    return kind.shape_for(local_shard(param) if kind.block else param)


def _fits(value: Any, kind: State, param: Tensor) -> bool:
    """Whether copying keeps the value's meaning. Integers are codes, which a cast would spoil."""
    if not isinstance(value, Tensor) or value.shape != _shape(kind, param):
        return False
    dtypes = {value.dtype, kind.dtype_for(param)}
    return len(dtypes) == 1 or all(dtype.to_real().is_floating_point for dtype in dtypes)


def _new(
    rule: UpdateRule, kind: State, param: Tensor, home: torch.device, value: Tensor | None
) -> Tensor:
    where: Any = {"dtype": kind.dtype_for(param), "device": home}
    if kind.block:
        result = torch.empty(_shape(kind, param), **where)
    else:
        order = torch.preserve_format if rule.alignment == 1 else torch.contiguous_format
        result = torch.empty_like(param, memory_format=order, **where)
    if value is None:
        local_shard(result).fill_(kind.fill)
    else:
        local_shard(result).copy_(local_shard(value).detach())
    return result


def _step_on(device: torch.device, step: Any) -> Tensor:
    tensor = torch.as_tensor(step, dtype=torch.float32, device=device)
    return tensor.reshape(()) if tensor.ndim and tensor.numel() == 1 else tensor


class VersionCounters(dict[torch.device, Tensor]):
    """An empty tensor on each device, whose version counter an optimizer's state shares."""

    def __missing__(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return self.setdefault(device, torch.empty(0, dtype=torch.float32, device=device))


def adopt(changes: Iterable[tuple[Values, Mapping[str, Any]]], counters: VersionCounters) -> None:
    """Remake the tensors that each new state adds to its old one, so that steps visit them faster.

    They share a version counter, so a step bumps one rather than three for each parameter.
    Small ones get headers that lie side by side, not one to a page
    between their data. Memory stays unshared, so saving and freeing work as usual.
    """
    added = [
        (state, key, value)
        for state, before in changes
        for key, value in state.items()
        if type(value) is Tensor and value is not before.get(key) and not value.is_inference()
    ]
    added.sort(key=lambda item: str(item[1]))
    small = []
    for state, key, value in added:
        is_small = value.is_cpu and value.is_contiguous() and value.numel() <= _SMALL
        state[key] = tensor = counters[value.device].detach()
        tensor.data = value.new_empty(0) if is_small else value
        if is_small:
            small.append((tensor, value))
    for tensor, value in small:
        tensor.resize_(value.shape).copy_(value)
