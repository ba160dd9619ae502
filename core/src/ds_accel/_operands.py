"""An op's operands, and matching a call's arguments against them."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ds_accel.tensors import check_disjoint, check_plain, check_writable, holds_values

DType = torch.dtype | str
"""A dtype, or the name of one of the op's `dtypes`."""

_DIM = r"\s*\(*\w+\)*(\s*([-+*%]|//)\s*\(*\w+\)*)*\s*"
_SHAPE = re.compile(rf"|(\*\w+\s*|{_DIM})(,{_DIM})*")


@dataclass(frozen=True)
class Scalar:
    """Any argument that is not a tensor. Conditions and shapes may name it."""

    kind: type
    default: Any = ...

    def converted(self, name: str, value: Any) -> Any:
        if self.kind is int and (
            isinstance(value, bool) or not isinstance(value, numbers.Integral)
        ):
            raise ValueError(f"{name} must be a whole number, not {value!r}")
        if self.kind in (int, float, bool) and hasattr(value, "__float__"):
            return self.kind(value)
        if not isinstance(value, self.kind):
            raise TypeError(f"{name} must be a {self.kind.__name__}, not {type(value).__name__}")
        return value


@dataclass(frozen=True)
class Input:
    """A tensor that the kernel only reads.

    `shape` lists names, numbers or arithmetic on them, as in "batch, 3 * heads". A first entry such
    as "*rows" stands for any number of dimensions, which the kernel gets as one. `default` is None
    if the tensor may be left out, or a function of the sizes and the device that makes it. With
    `contiguous`, any other layout is refused rather than copied.
    """

    shape: str
    dtype: DType | tuple[DType, ...] = "dtype"
    _: KW_ONLY
    default: Any = ...
    contiguous: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shape, str) or not _SHAPE.fullmatch(self.shape):
            raise TypeError(f'a shape is written like "*rows, 2 * width", not {self.shape!r}')

    @functools.cached_property
    def dims(self) -> list[str]:
        return [dim.strip() for dim in self.shape.split(",") if dim.strip()]

    @functools.cached_property
    def named_axes(self) -> list[tuple[str, int]]:
        axes = enumerate(self.dims, start=-len(self.dims))
        return [(dim, axis) for axis, dim in axes if dim.isidentifier()]

    @functools.cached_property
    def leading(self) -> str:
        return self.dims[0][1:] if self.shape.startswith("*") else ""


class InPlace(Input):
    """A tensor that the kernel reads and updates."""


class Output(Input):
    """A tensor that the kernel fills. It is allocated, unless the caller gives it by name."""


Operand = Input | Scalar

compiled = functools.cache(lambda source: compile(source, source, "eval"))


class Arguments:
    """One valid call. `known` has its sizes, dtypes and scalars, and `values` its operands."""

    def __init__(
        self,
        operands: Mapping[str, Operand],
        dtypes: Mapping[str, Sequence[DType]],
        requires: Mapping[str, str],
        values: dict[str, Any],
        known: dict[str, Any],
    ) -> None:
        self._operands, self.values, self.known = operands, values, known
        self._leading: dict[str, torch.Size] = {}
        self._sources: dict[str, str] = {}  # the operand that gave each size and dtype
        self.tensors: dict[str, Input] = {}
        for name, operand in operands.items():
            if isinstance(operand, Scalar):
                values[name] = known[name] = operand.converted(name, values[name])
            elif values[name] is not None or not _may_be_absent(operand):
                self._learn(name, operand)
        self.device = values[next(iter(self.tensors))].device
        try:
            for name, allowed in dtypes.items():
                self._check_dtype(self._sources.get(name, name), self._evaluate(name), allowed)
            for condition, problem in requires.items():
                if not self._evaluate(condition):
                    raise ValueError(problem.format_map(known))
            for name, operand in self.tensors.items():
                self._check(name, operand)
            self._check_writes()
            self._fill_in()
        except NameError as error:
            raise TypeError(f"no operand has {error.name} by itself, so give it by name") from None

    def _evaluate(self, source: str) -> Any:
        return (
            self.known[source] if source in self.known else eval(compiled(source), {}, self.known)
        )

    def shape_of(self, operand: Input) -> tuple[int, ...]:
        if not operand.leading:
            return tuple(map(self._evaluate, operand.dims))
        leading = self._leading.get(operand.leading)
        first = (self._evaluate(operand.leading),) if leading is None else leading
        return (*first, *map(self._evaluate, operand.dims[1:]))

    def for_kernel(self, stage: Callable[[str, Tensor], Tensor]) -> list[Any]:
        """The kernel's arguments. `stage` is given each tensor whose layout does not suit."""
        arguments = dict(self.values)
        for name, operand in self.tensors.items():
            tensor = arguments[name]
            if not (tensor.is_contiguous() and holds_values(tensor)):
                if operand.contiguous:
                    raise ValueError(f"{name} must be contiguous, since a copy would cost too much")
                tensor = stage(name, tensor)
            arguments[name] = tensor = tensor.detach()
            if operand.leading:
                fixed = tensor.shape[tensor.ndim - len(operand.dims) + 1 :]
                arguments[name] = tensor.view(self.known[operand.leading], *fixed)
        return [arguments[name] for name in self._operands]

    def _learn(self, name: str, operand: Input) -> None:
        tensor = self.values[name]
        check_plain(tensor, name)
        shape, known, leading = tensor.shape, self.known, operand.leading
        extra = len(shape) - len(operand.dims) + bool(leading)
        if extra < 0 or (extra and not leading):
            raise ValueError(f"{name} has {len(shape)} dimensions, but must be [{operand.shape}]")
        if leading and leading not in known:
            self._leading[leading] = shape[:extra]
            known[leading], self._sources[leading] = math.prod(shape[:extra]), name
        for key, axis in operand.named_axes:
            if key not in known:
                known[key], self._sources[key] = shape[axis], name
        if isinstance(operand.dtype, str) and operand.dtype not in known:
            known[operand.dtype], self._sources[operand.dtype] = tensor.dtype, name
        self.tensors[name] = operand

    def _check(self, name: str, operand: Input) -> None:
        tensor, shape = self.values[name], self.shape_of(operand)
        if tensor.shape != shape:
            used = (key for dim in operand.dims for key in compiled(dim.lstrip("*")).co_names)
            others = dict.fromkeys(self._sources.get(key, name) for key in used)
            causes = [f"{o} has shape {tuple(self.values[o].shape)}" for o in others if o != name]
            since = f", since {' and '.join(causes)}" if causes else ""
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}{since}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, not {self.device}")
        if tensor.dtype is not self.known.get(operand.dtype, operand.dtype):  # type: ignore[arg-type]
            self._check_dtype(name, tensor.dtype, alternatives(operand))
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this op lacks; use torch.no_grad()"
            )

    def _check_dtype(self, what: str, found: object, allowed: Sequence[DType]) -> None:
        dtypes = [self.known[each] if isinstance(each, str) else each for each in allowed]
        if found not in dtypes:
            sources = [self._sources[each] for each in allowed if each in self._sources]
            since = "".join(f", since {name} is {self.values[name].dtype}" for name in sources)
            names = " or ".join(map(str, dict.fromkeys(dtypes)))
            raise TypeError(f"{what} is {found}, not {names}{since}")

    def _check_writes(self) -> None:
        self.written = [name for name, kind in self.tensors.items() if type(kind) is not Input]
        for name in self.written:
            check_writable(self.values[name], name)
        if self.written:
            read = [(self.values[name], name) for name in self.tensors if name not in self.written]
            check_disjoint([(self.values[name], name) for name in self.written], read)

    def _fill_in(self) -> None:
        for name, operand in self._operands.items():
            if isinstance(operand, Scalar) or name in self.tensors or operand.default is None:
                continue
            if isinstance(operand, Output):
                dtype, shape = alternatives(operand)[0], self.shape_of(operand)
                if min(shape, default=0) < 0:
                    raise ValueError(f"{name} cannot have shape {shape}")
                dtype = self.known[dtype] if isinstance(dtype, str) else dtype
                self.values[name] = torch.empty(shape, dtype=dtype, device=self.device)
                self.written.append(name)
            else:
                self.values[name] = operand.default(self.known, self.device)
                self._check(name, operand)
            self.tensors[name] = operand


def alternatives(operand: Input) -> tuple[DType, ...]:
    return operand.dtype if isinstance(operand.dtype, tuple) else (operand.dtype,)


def _may_be_absent(operand: Input) -> bool:
    return isinstance(operand, Output) or operand.default is not ...
