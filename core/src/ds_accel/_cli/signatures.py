"""Kernels' signatures as Markdown, from their ops' declarations."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from ds_accel._operands import InPlace, Input, Operand, Output, Scalar, alternatives
from ds_accel.contracts import Op

_USES = {Input: "read", InPlace: "updated", Output: "filled"}


def describe(op: Op) -> str:
    parts = [f"## {op.selector.label}"]
    if op.operands:
        rows = [_row(name, operand) for name, operand in op.operands.items()]
        parts += [f"`kernel({', '.join(op.operands)})`", inspect.getdoc(op.reference) or ""]
        parts += ["\n".join(["| Argument | Use | Shape | Type |", "|---|---|---|---|", *rows])]
    else:
        parts += [inspect.getdoc(op.reference) or "", *_methods(op.reference)]
    dtypes = (f"`{name}` ({_names(allowed)})" for name, allowed in op.dtypes.items())
    parts.append(f"`request.dtypes` holds {', then '.join(dtypes)}.")
    if op.requires:
        parts[-1] += f" Calls satisfy {' and '.join(f'`{rule}`' for rule in op.requires)}."
    return "\n\n".join(filter(None, parts))


def _row(name: str, operand: Operand) -> str:
    if isinstance(operand, Scalar):
        return f"| `{name}` | | | {operand.kind.__name__} |"
    use = _USES[type(operand)] + (", or None" if operand.default is None else "")
    shape = ", ".join(operand.dims).removeprefix("*")
    return f"| `{name}` | {use} | `[{shape}]` | {_names(alternatives(operand))} |"


def _names(dtypes: Iterable[Any]) -> str:
    names = (f"`{d}`" if isinstance(d, str) else str(d).removeprefix("torch.") for d in dtypes)
    return " or ".join(names)


def _methods(kernel: Any) -> Iterable[str]:
    for name in dict.fromkeys(name for owner in kernel.__mro__ for name in vars(owner)):
        if not name.startswith("_") and inspect.isfunction(method := getattr(kernel, name)):
            names = [each for each in inspect.signature(method).parameters if each != "self"]
            yield f"### `{name}({', '.join(names)})`\n\n{inspect.getdoc(method) or ''}".strip()
