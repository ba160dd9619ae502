"""Looking into optimizers that we did not write, and having them step other tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ds_accel.optim import FusedAdam, FusedAdamW

Groups = list[dict[str, Any]]

# Exactly these, since a subclass may well look at a whole tensor.
_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, FusedAdam, FusedAdamW),
)


def listed(made: Any) -> list[Optimizer]:
    parts = list(made) if isinstance(made, list | tuple) else [made]
    if not parts or not all(isinstance(part, Optimizer) for part in parts):
        raise TypeError(f"optimizer= must give a torch optimizer or a list of them, not {made!r}")
    return parts


def with_inner(parts: Iterable[Optimizer]) -> list[Optimizer]:
    """The optimizers, and those that they hold as attributes."""
    found = list(parts)
    for outer in found:  # which grows as we go
        for value in vars(outer).values():
            members = value.values() if isinstance(value, dict) else value
            for member in members if isinstance(value, list | tuple | dict) else [value]:
                if isinstance(member, Optimizer) and member not in found:
                    found.append(member)
    return found


def share_state(parts: Iterable[Optimizer], state: dict[Any, Any]) -> None:
    """Keep all the parts' state in one place, where checkpoints find it."""
    for part in with_inner(parts):
        if vars(part).get("state", state) is not state:
            state.update(part.state)
            part.state = state  # type: ignore[assignment]


def is_elementwise(parts: Iterable[Optimizer]) -> bool:
    return all(type(part) in _ELEMENTWISE for part in parts)


def needs_closure(part: Optimizer) -> bool:
    closure = inspect.signature(part.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def kind_of(parts: Iterable[Optimizer]) -> str:
    """A name for whose state this is. All Adams can take each other's."""
    names = ("Adam" if isinstance(part, optim.Adam) else type(part).__name__ for part in parts)
    return " and ".join(dict.fromkeys(names))


@contextlib.contextmanager
def standing_in(
    parts: Iterable[Optimizer], state: dict[Any, Any], stand_ins: Mapping[Tensor, Tensor]
) -> Iterator[None]:
    """Meanwhile the parts hold each stand-in for its parameter, and no other parameters."""
    groups = {id(g): g for part in with_inner(parts) for g in part.param_groups}.values()
    before: Groups = [{k: g[k] for k in ("params", "param_names") if k in g} for g in groups]
    for group, columns in zip(groups, before, strict=True):
        kept = [index for index, param in enumerate(columns["params"]) if param in stand_ins]
        group.update({key: [column[index] for index in kept] for key, column in columns.items()})
        group["params"] = [stand_ins[param] for param in group["params"]]
    _rekey(state, stand_ins.items())
    try:
        yield
    finally:
        _rekey(state, [(stand_in, param) for param, stand_in in stand_ins.items()])
        for group, columns in zip(groups, before, strict=True):
            group.update(columns)


def _rekey(state: dict[Any, Any], pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for old, new in pairs:
        if old is not new and old in state:
            state[new] = state.pop(old)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype
