"""The one launcher. A kernel's argument is made from the op's operands, sizes and dtypes.

A kernel in sycl/ reads them as `a.name`. A dtype is a type, `A::name`, and a name in capitals is a
constant. A kernel is compiled when it is first launched with those types and constants.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_accel.contracts import Input, Op, op_named
from ds_xpu import _runtime, _toolchain
from ds_xpu._runtime import ITEMS, Grid

Given = dict[str, Any]

LANES, BLOCK = 16, 1024  # as in sycl/common.h
SUB_GROUPS = ITEMS // LANES

_ACTIVATIONS = ("silu", "gelu_tanh")
_SCALARS = {int: "i64", bool: "i64", float: "float", str: "Activation"}
_ENTRY = """
namespace experimental = sycl::ext::oneapi::experimental;
extern "C" SYCL_EXTERNAL
SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((experimental::nd_range_kernel<1>))
SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((experimental::sub_group_size<LANES>))
"""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def _items_for(size: int) -> int:
    return min(cdiv(size, LANES) * LANES, ITEMS)


_GRID_NAMES = {
    **{"Grid": Grid, "cdiv": cdiv, "items_for": _items_for},
    **{"LANES": LANES, "ITEMS": ITEMS, "SUB_GROUPS": SUB_GROUPS, "BLOCK": BLOCK},
}


class _Source(NamedTuple):
    text: str
    grid: CodeType
    names: frozenset[str]  # that its file reads


@functools.cache
def _sources() -> dict[str, _Source]:
    common, found = (_toolchain.SOURCES / "common.h").read_text(), {}
    for path in _toolchain.SOURCES.glob("*.cpp"):
        text = path.read_text()
        names = frozenset(re.findall(r"\b(?:a\.|A::)(\w+)", text))
        for name, grid in re.findall(r"^KERNEL\((\w+), (.*?)\) \{", text, re.MULTILINE):
            code = compile(f"Grid({grid})", path.name, "eval")
            found[name] = _Source(f'{common}\n#line 1 "{path.name}"\n{text}', code, names)
    return found


def prepare(kernel: str, given: Mapping[str, Any]) -> Callable[[], None]:
    """The launch, to be made once or many times. The caller keeps its tensors alive."""
    source, device = _sources()[kernel], given["device"]
    kinds, values = [], []
    for name, value in given.items():
        if name not in source.names:
            continue
        if name.isupper() or isinstance(value, torch.dtype):
            kinds.append((name, value))
        elif isinstance(value, Tensor):
            kinds.append((name, (value.dtype,)))
            values.append(value.data_ptr())
        elif value is None:  # typed as if it were given, so that both calls share a kernel
            kinds.append((name, (given.get(f"{name}.dtype", torch.float32),)))
            values.append(0)
        else:
            kinds.append((name, type(value)))
            values.append(_ACTIVATIONS.index(value) if isinstance(value, str) else value)
    grid = eval(source.grid, _GRID_NAMES, given)
    handle, layout = _built(kernel, device, tuple(kinds), grid.local_floats > 0)
    return functools.partial(_runtime.submit, device, handle, grid, layout.pack(*values))


def launch(kernel: str, given: Mapping[str, Any], **others: Any) -> None:
    prepare(kernel, {**given, **others})()


@functools.cache
def _built(
    kernel: str, device: torch.device, kinds: tuple[tuple[str, Any], ...], has_local: bool
) -> tuple[int | None, struct.Struct]:
    members, layout = [], ""
    for name, kind in kinds:
        if isinstance(kind, torch.dtype):
            members.append(f"using {name} = {_type(kind)};")
        elif isinstance(kind, int):
            members.append(f"static constexpr int {name} = {kind};")
        elif isinstance(kind, tuple):
            members.append(f"Array<{_type(*kind)}> {name};")
            layout += "Q"
        else:
            members.append(f"{_SCALARS[kind]} {name};")
            layout += "f" if kind is float else "q"
    taken, passed = "Arguments a", "a"
    if has_local:
        taken, passed = f"{taken}, experimental::work_group_memory<float[]> local", "a, &local[0]"
    source = f"{_sources()[kernel].text}\nstruct Arguments {{ {' '.join(members)} }};{_ENTRY}"
    source += f"void {_runtime.ENTRY}({taken}) {{ {kernel}({passed}); }}\n"
    return _runtime.build(kernel, source, device), struct.Struct(f"{layout}0q")


def _type(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Kernel:
    """An op that is one launch of the kernel of its name, or else a function of several."""

    def __init__(self, op: str, steps: Callable[[Given], None] | None = None) -> None:
        self._op: Op = op_named(op)
        self._steps = steps

    def bind(self, *operands: Any) -> Callable[[], None]:
        given = self._op.by_name(*operands)
        for name, operand in self._op.operands.items():
            if isinstance(operand, Input):
                given[f"{name}.dtype"] = given.get(str(operand.dtype), operand.dtype)
            elif operand.kind is float:
                given[name] = float(given[name])
            elif isinstance(given[name], tuple):  # a group of floats
                given |= {key: float(each) for key, each in given.pop(name)._asdict().items()}
        given["device"] = operands[0].device
        if self._steps:
            return functools.partial(self._steps, given)
        run = prepare(self._op.name, given)
        vars(run)["operands"] = operands  # it has only their addresses
        return run

    def __call__(self, *operands: Any) -> None:
        self.bind(*operands)()


def scratch(given: Given, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=given["device"])
