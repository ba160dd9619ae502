"""Declaring an op. One declaration gives its validation, listing, pinning, checks and manual."""

from __future__ import annotations

import builtins
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ds_accel._dispatch import Selector, declared, kernel_for, pin, selected_kernel
from ds_accel._operands import (
    Arguments,
    DType,
    InPlace,
    Input,
    Operand,
    Output,
    Scalar,
    alternatives,
    compiled,
)
from ds_accel.tensors import FLOATS

__all__ = [
    "BoundCall",
    "InPlace",
    "Input",
    "Op",
    "Output",
    "Scalar",
    "kernel_for",
    "op_named",
    "pin",
    "selected_kernel",
]


def op_named(name: str) -> Op:
    """Any installed op, such as "linear", or "linear[int4]" for a storage format."""
    return declared(name)


@dataclass(eq=False)
class Op:
    """An op's contract. A plugin offers it from `ds_contracts`, and programs call it.

    `reference` is the kernel in plain torch, and its docstring says what the op computes.
    `operands` are the kernel's arguments, in order. A kernel gets contiguous, non-empty tensors on
    one device, and returns nothing. `dtypes` names the dtypes that choose a kernel, in the order of
    `Request.dtypes`, with what each may be. `requires` maps a condition on the sizes and scalars to
    the message for a call that breaks it.

    `cases` are `conformance.Case`s, or functions of a device and a dtype; a `module:attribute` path
    loads them late. They run in the `checked` dtypes, by default all that the first may be.
    A storage `format` makes this one variant of the op, which only kernels for that format serve.
    A `tuned_reference` is fast, so using it gives no warning.
    """

    name: str
    reference: Any
    operands: Mapping[str, Operand]
    _: KW_ONLY
    cases: Mapping[str, Any] | str
    dtypes: Mapping[str, Sequence[DType]] = field(default_factory=lambda: {"dtype": FLOATS})
    requires: Mapping[str, str] = field(default_factory=dict)
    checked: Sequence[Any] = ()
    format: str | None = None
    tuned_reference: bool = False

    def __post_init__(self) -> None:
        self._check_kinds()
        self.checked = self.checked or next(iter(self.dtypes.values()))
        self.selector = Selector(self)
        self._positional = [n for n, kind in self.operands.items() if not isinstance(kind, Output)]
        self._outputs = [name for name in self.operands if name not in self._positional]
        tensors = [kind for kind in self.operands.values() if not isinstance(kind, Scalar)]
        dims = [dim.lstrip("*") for kind in tensors for dim in kind.dims]
        self.sizes = {name for dim in dims for name in compiled(dim).co_names} - {*self.operands}
        if self.operands:
            self._check_declaration(tensors)

    def __repr__(self) -> str:
        return f"<Op {self.selector.label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self.selector.check_declared()
        return op_named, (self.selector.label,)  # by name, as a function is

    @property
    def generation(self) -> int:
        """It changes whenever kernels selected earlier may no longer be the right ones."""
        return self.selector.generation

    def select(self, device: torch.device, *dtypes: torch.dtype) -> tuple[str, Any]:
        """The name and the implementation of the kernel for one of each of `dtypes`."""
        return self.selector.select(device, dtypes)

    def has_kernel(self, device: torch.device, *dtypes: torch.dtype) -> bool:
        """Whether a plugin or a pin serves these. A caller with a way of its own asks first."""
        return self.selector.has_kernel(device, dtypes)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Check the operands, run the best kernel, and return the outputs.

        Outputs are given by name, if at all. So are sizes and dtypes that no operand shows.
        """
        if torch.compiler.is_compiling():  # raw pointers cannot be traced
            return torch.compiler.disable(self._call)(arguments, named)
        return self._call(arguments, named)

    def bind(self, *arguments: Any, **named: Any) -> BoundCall:
        """Check, select and pack once, for a loop that then only calls the result."""
        return BoundCall(self, self._match(arguments, named))

    def check(self, *arguments: Any, **named: Any) -> None:
        """Raise as a call would, and change nothing."""
        self._match(arguments, named)

    def by_name(self, *operands: Any) -> dict[str, Any]:
        """For a kernel: its arguments by name, with the sizes and the dtypes that they show."""
        named = dict(zip(self.operands, operands, strict=True))
        for key, (name, axis) in self._shown.items():
            named[key] = named[name].dtype if axis is None else named[name].shape[axis]
        return named

    @functools.cached_property
    def _shown(self) -> dict[str, tuple[str, int | None]]:
        shown: dict[Any, tuple[str, int | None]] = {}
        for name, kind in self.operands.items():
            if isinstance(kind, Input) and kind.default is not None:
                for key, axis in [*kind.named_axes, (kind.leading, 0), (kind.dtype, None)]:
                    if key in self.sizes or key in self.dtypes:
                        shown.setdefault(key, (name, axis))
        return shown

    def _call(self, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        call, copies = self._match(arguments, named), {}

        def stage(name: str, tensor: Tensor) -> Tensor:
            copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return copies[name].copy_(tensor)

        operands = call.for_kernel(stage)
        kernel = self.kernel_of(call)
        returned = _without_autocast(call.device.type, functools.partial(kernel, *operands))
        if kernel is self.reference and _is_new_tensor(returned, operands):
            raise TypeError(f"{self.name}'s reference must write its result, not return it")
        for name in copies.keys() & call.written:
            call.values[name].copy_(copies[name])
        torch.autograd.graph.increment_version([call.values[name] for name in call.written])
        return self.result_of(call)

    def _match(self, arguments: Sequence[Any], named: dict[str, Any]) -> Arguments:
        if not self.operands:
            raise TypeError(f"{self.name} declares no operands; its package has the way to call it")
        values = dict(zip(self._positional, arguments, strict=False))
        if len(values) < len(arguments) or values.keys() & named.keys():
            raise TypeError(f"{self.name} takes {', '.join(self._positional)}, once each")
        for name, operand in self.operands.items():
            default = (
                None if name in self._outputs or callable(operand.default) else operand.default
            )
            if values.setdefault(name, named.pop(name, default)) is ...:
                raise TypeError(f"{self.name} needs {name}")
        for name in named.keys() - self.dtypes.keys():
            if name not in self.sizes:
                raise TypeError(f"{self.name} has no operand or size named {name}")
            named[name] = Scalar(int).converted(name, named[name])
        return Arguments(self.operands, self.dtypes, self.requires, values, named)

    def kernel_of(self, call: Arguments) -> Any:
        empty = {name for name in call.tensors if not call.values[name].numel()}
        if empty:
            return (lambda *operands: None) if empty.issuperset(call.written) else self.reference
        return self.select(call.device, *map(call.known.get, self.dtypes))[1]  # type: ignore[arg-type]

    def result_of(self, call: Arguments) -> Any:
        outputs = tuple(call.values[name] for name in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _check_kinds(self) -> None:
        tables = ["operands", "dtypes", "requires"]
        if not isinstance(self.cases, str):
            tables.append("cases")
        for name in tables:
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"{self.name}'s {name} must be a dict, not {getattr(self, name)!r}")
        for name, kind in self.operands.items():
            if not isinstance(kind, Operand):
                raise TypeError(f"{self.name}'s {name} must be an operand such as Input(...)")

    def _check_declaration(self, tensors: list[Input]) -> None:
        known = {*self.sizes, *self.operands, *self.dtypes, *vars(builtins)}
        for condition in self.requires:
            for name in set(compiled(condition).co_names) - known:
                raise TypeError(f"{self.name} requires {condition!r}, but has nothing named {name}")
        taken = list(inspect.signature(self.reference).parameters)
        if taken != list(self.operands):
            raise TypeError(f"{self.name}'s reference takes {taken}, not {list(self.operands)}")
        if all(type(kind) is Input for kind in tensors):
            raise TypeError(f"{self.name} writes nothing: declare an Output or an InPlace operand")
        if not any(type(kind) is not Output and kind.default is ... for kind in tensors):
            raise TypeError(f"{self.name} needs a tensor that every call gives, to show the device")
        for kind in tensors:
            for dtype in alternatives(kind):
                if not isinstance(dtype, torch.dtype) and dtype not in self.dtypes:
                    raise TypeError(f"{self.name} has no dtype named {dtype!r}")


class BoundCall:
    """An op with its operands. Change their values in place, and call it again.

    A kernel that has a `bind` method is given the operands once, and returns what to call.
    """

    def __init__(self, op: Op, call: Arguments) -> None:
        def refuse(name: str, tensor: Tensor) -> Tensor:
            raise ValueError(f"{name} must be contiguous to be bound, since a copy would go stale")

        self._op, self._call, self._operands = op, call, call.for_kernel(refuse)
        self._tensors = [call.values[name] for name in call.tensors]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._written = [call.values[name] for name in call.written]
        self._device_type = call.device.type
        self.result = op.result_of(call)
        self._pack()

    def __call__(self) -> Any:
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            places = zip(self._call.tensors, self._tensors, self._addresses, strict=True)
            moved = next(name for name, tensor, address in places if tensor.data_ptr() != address)
            raise ValueError(f"{moved} has been freed or given other memory; bind it again")
        if self._generation != self._op.selector.generation:
            self._pack()
        _without_autocast(self._device_type, self._run)
        torch.autograd.graph.increment_version(self._written)
        return self.result

    def __reduce__(self) -> str:
        raise TypeError("a bound call holds addresses, so it cannot be copied; bind the op again")

    def _pack(self) -> None:
        kernel = self._op.kernel_of(self._call)
        self._run: Callable[[], object]
        if hasattr(kernel, "bind"):
            self._run = kernel.bind(*self._operands)
        else:
            self._run = functools.partial(kernel, *self._operands)
        self._generation = self._op.generation


_has_autocast = functools.cache(torch.amp.is_autocast_available)


def _without_autocast(device_type: str, run: Callable[[], Any]) -> Any:
    """It would lower the precision of a kernel that is made of torch's operators."""
    if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return run()
    return run()


def _is_new_tensor(value: object, operands: list[Any]) -> bool:
    storages = (each.untyped_storage() for each in operands if isinstance(each, Tensor))
    return isinstance(value, Tensor) and all(value.untyped_storage() is not s for s in storages)
