"""Refusing, before the model is changed, an optimizer that a stage would get wrong."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import ds_accel
from ds_train._inspection import (
    Groups,
    is_elementwise,
    kind_of,
    needs_closure,
    share_state,
    standing_in,
    with_inner,
)
from ds_train._onebit.base import CompressedOptimizer

_SIDES, _STEPS = (6, 128), 3  # of the trial; the larger is for optimizers that work in blocks


def check_parameters(parts: list[Optimizer], groups: Groups) -> None:
    given = {param for group in groups for param in group["params"]}
    held = Counter(_parameters([group for part in parts for group in part.param_groups]))
    if held.keys() - given:
        raise ValueError("the optimizer has a parameter that is not in the groups it was given")
    for param in given:
        if held[param] != 1:
            fault = "more than once" if held[param] else "nowhere; choose with params="
            raise ValueError(f"the optimizer has a parameter of shape {tuple(param.shape)} {fault}")


def check_class(kind: object) -> None:
    if isinstance(kind, type) and issubclass(kind, CompressedOptimizer):
        raise ValueError(f"{kind.__name__} does its own communication; use it without prepare()")


def check_kind(parts: list[Optimizer], stage: int, is_plain: bool) -> None:
    for part in with_inner(parts):
        name = type(part).__name__
        check_class(type(part))
        if needs_closure(part) and not (is_plain and len(parts) == 1):
            raise ValueError(
                f"{name} searches along all parameters at once, so it cannot work on shards, on "
                "master weights or with clipping; use stage 0 in float32, without max_grad_norm"
            )
        if isinstance(part, torch.optim.SparseAdam) and stage >= 2:
            raise ValueError(f"{name} needs sparse gradients, which have no shards; use stage 1")
        if len(parts) > 1 and getattr(part, "max_grad_norm", None) is not None:
            raise ValueError("max_grad_norm spans all the optimizers: give it to prepare()")


def try_on_stand_ins(
    make: Callable[[Groups], list[Optimizer]], parts: list[Optimizer], groups: Groups, apart: bool
) -> None:
    """Step small tensors as they are, and then as we will: as copies and, if `apart`, in two lots.

    That finds optimizers whose update of one parameter depends on the others.
    """
    if is_elementwise(parts):
        return
    with torch.random.fork_rng([]):
        for side in _SIDES:
            try:
                expected = _trial(make, groups, side, None)
                break
            except Exception as error:
                if apart and side == _SIDES[-1]:
                    raise ValueError(
                        f"{kind_of(parts)} cannot be tried on small tensors ({error!r}), so it is "
                        "not known to be right on shards; use stage 0"
                    ) from error
        else:
            return
        try:
            lots = 2 if apart else 1
            actual = [_trial(make, groups, side, slice(first, None, lots)) for first in range(lots)]
        except Exception as error:
            raise ValueError(_refusal(parts, apart)) from error
    for index, moved in enumerate(expected):
        if (actual[index % lots][index] - moved).norm() > 1e-3 * moved.norm():
            raise ValueError(_refusal(parts, apart))


def _refusal(parts: list[Optimizer], apart: bool) -> str:
    where, way_out = ("shards", "stage 0") if apart else ("master weights", "float32")
    return (
        f"{kind_of(parts)} cannot work on {where}: it updates a parameter differently when that "
        f"is a copy, or when others are left out; use {way_out}"
    )


def _trial(
    make: Callable[[Groups], list[Optimizer]], groups: Groups, side: int, lot: slice | None
) -> list[Tensor]:
    """How far each parameter moves."""
    torch.default_generator.manual_seed(0)
    device = "cpu" if side == _SIDES[0] else ds_accel.get_accelerator().device()

    def small(param: Tensor) -> Tensor:
        values = 0.01 * torch.randn([min(n, side) for n in param.shape], device="cpu")
        return nn.Parameter(values.to(device))

    groups = [{**group, "params": list(map(small, group["params"]))} for group in groups]
    params = _parameters(groups)
    starts = [param.detach().clone() for param in params]
    grads = [
        [torch.randn(p.shape, device="cpu").to(device) + 1 for p in params] for _ in range(_STEPS)
    ]
    parts = make(groups)
    check_parameters(parts, groups)
    stand_ins = {p: p if lot is None else p.detach().clone() for p in params[lot or slice(None)]}
    state: dict[Any, Any] = defaultdict(dict)
    if lot is not None:
        share_state(parts, state)
    for step_grads in grads:
        for param, grad in zip(params, step_grads, strict=True):
            stand_ins.get(param, param).grad = grad
        with standing_in(parts, state, stand_ins):
            for part in parts:
                part.step()
    return [stand_ins.get(p, p).detach() - start for p, start in zip(params, starts, strict=True)]


def _parameters(groups: Groups) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]
