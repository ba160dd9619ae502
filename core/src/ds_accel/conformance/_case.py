"""Cases that are made from an op's declaration, and judged by its reference in float64."""

from __future__ import annotations

import copy
import math
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_accel._operands import Input, Output, Scalar, alternatives, compiled
from ds_accel.conformance._guards import Guards
from ds_accel.conformance._results import require, require_close
from ds_accel.contracts import Op


class Case:
    """Give the sizes and the scalars, and any tensor that should not be random.

    A float may be off by one rounding, plus `slack` times the largest exact value.
    """

    def __init__(self, *, slack: float = 1e-5, **given: Any) -> None:
        self._slack, self._given = slack, given

    def run(self, op: Op, device: torch.device, dtype: torch.dtype) -> None:
        for name in self._given.keys() - {*op.operands, *op.dtypes, *op.sizes}:
            require(False, f"the case gives {name}, which the op does not have")
        known = dict(zip(op.dtypes, op.selector.dtypes_with(dtype), strict=True)) | self._given
        for name, operand in op.operands.items():
            if isinstance(operand, Input) and isinstance(tensor := known.get(name), Tensor):
                dims = (dim.lstrip("*") for dim in operand.dims)
                known = dict(zip(dims, tensor.shape, strict=True)) | known
            elif isinstance(operand, Scalar) and operand.default is not ...:
                known.setdefault(name, operand.default)
        start = {name: _value(name, operand, known) for name, operand in op.operands.items()}
        tensors = {name: op.operands[name] for name, v in start.items() if isinstance(v, Tensor)}
        exact = {**start, **{name: _widened(start[name], kind) for name, kind in tensors.items()}}
        outputs = [name for name, kind in tensors.items() if isinstance(kind, Output)]
        again = {**copy.deepcopy(exact), **{name: torch.ones_like(exact[name]) for name in outputs}}
        op.reference(*exact.values()), op.reference(*again.values())
        for name in outputs:
            require(_bits(exact[name]) == _bits(again[name]), f"the reference does not fill {name}")
        for is_bound in (False, True):
            guards = Guards(device)
            placed = dict(
                zip(tensors, guards.shaped(*map(start.__getitem__, tensors)), strict=True)
            )
            call: Callable[[], object] = partial(op, **start | placed)
            if is_bound:  # to other values, since a bound call must read them when it runs
                call = op.bind(**start | {name: t.zero_() for name, t in placed.items()})
                for name, tensor in placed.items():
                    tensor.copy_(start[name])
            call()
            guards.check()
            for name, ours in placed.items():
                if type(tensors[name]) is Input:
                    require(_bits(ours) == _bits(start[name]), f"it wrote to {name}")
                elif ours.is_floating_point():
                    require_close(ours, exact[name], name, self._slack)
                else:
                    require(_bits(ours) == _bits(exact[name]), f"{name} is wrong")


def cases_of(op: Op) -> dict[str, Callable[[torch.device, torch.dtype], None]]:
    """Each runs on whichever kernel is selected, and raises if that breaks the contract."""
    cases = pkgutil.resolve_name(op.cases) if isinstance(op.cases, str) else op.cases
    return {name: partial(c.run, op) if isinstance(c, Case) else c for name, c in cases.items()}


def _value(name: str, operand: Input | Scalar, known: dict[str, Any]) -> Any:
    if isinstance(operand, Scalar) or known.get(name, ...) is None:
        return _evaluate(name, known)
    dtype = alternatives(operand)[0]
    dtype = known[dtype] if isinstance(dtype, str) else dtype
    if name in known:
        return known[name].to("cpu", dtype).contiguous()
    shape = [_evaluate(dim.lstrip("*"), known) for dim in operand.dims]
    if dtype.is_floating_point:  # what the kernel leaves unfilled stays NaN
        return (torch.randn(shape) * (math.nan if isinstance(operand, Output) else 1)).to(dtype)
    if dtype.itemsize > 1 and not isinstance(operand, Output):
        raise TypeError(f"the case must give {name}, since random {dtype} may not be valid")
    return torch.randint(2 if dtype == torch.bool else 256, shape).to(dtype)


def _evaluate(source: str, known: dict[str, Any]) -> Any:
    for name in set(compiled(source).co_names) - known.keys():
        require(False, f"the case must give {name}")
    return eval(compiled(source), {}, known)


def _widened(tensor: Tensor, operand: Any) -> Tensor:
    widens = tensor.is_floating_point() and isinstance(alternatives(operand)[0], str)
    return tensor.to(torch.float64 if widens else tensor.dtype, copy=True)


def _bits(tensor: Tensor) -> list[int]:
    flat = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).tolist()
