"""Reading the addresses and layouts of many tensors in one native call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ds_cpu import _internals
from ds_cpu._library import library
from ds_cpu._native import Table
from ds_cpu._structures import structure

_FIXED_FACTS = 5  # of each tensor; a size and a stride follow for each dimension


def guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Any]], bool] | None:
    """A test that a list's tensors are as these are now. None if this torch cannot serve."""
    if not (fields := _fixed_fields()):
        return None
    types, capacity = list(map(type, tensors)), sum(_FIXED_FACTS + 2 * t.ndim for t in tensors)
    table, facts = Table(list(map(id, types))), Table(capacity)
    packed = structure("ds_headers_args").pack(
        types=table, count=len(types), facts=facts, capacity=capacity, **fields
    )
    describe = _function("ds_describe_tensors")
    if describe(packed, list(tensors)) != capacity:
        return None
    before = bytes(facts.memory)

    def unchanged(given: Sequence[Any], kept_alive: object = table) -> bool:
        fits = type(given) is list and len(given) == len(types)
        return fits and describe(packed, given) == capacity and facts.memory == before

    return unchanged


def addresses(tensors: Sequence[Tensor]) -> Table:
    are_tensors = all(issubclass(kind, Tensor) for kind in set(map(type, tensors)))
    if are_tensors and (fields := _fixed_fields()):
        count, table = len(tensors), Table(len(tensors))
        packed = structure("ds_headers_args").pack(
            types=None, count=count, facts=table, capacity=count, **fields
        )
        if _function("ds_tensor_addresses")(packed, list(tensors)) == count:
            return table
    return Table(list(map(Tensor.data_ptr, tensors)))


@functools.cache
def _function(name: str) -> Any:
    # It keeps the GIL, so that no other thread can change a tensor meanwhile.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)
    return prototype((name, library()))


class _Address(int):
    data_ptr = int.__int__


@functools.cache
def _fixed_fields() -> dict[str, int] | None:
    if not (_internals.TORCH_LIBRARY and (handle_offset := _internals.handle_offset())):
        return None
    torch_library = ctypes.CDLL(_internals.TORCH_LIBRARY)
    names = [path for path in structure("ds_headers_args").paths if path.startswith("get_")]
    try:
        functions = {name: torch_library[f"aoti_torch_{name}"] for name in names}
        functions["list_item"] = ctypes.pythonapi["PyList_GetItem"]
    except AttributeError:
        return None
    return {
        **{n: _Address(ctypes.cast(f, ctypes.c_void_p).value or 0) for n, f in functions.items()},
        "type_offset": object.__basicsize__ - 8,  # the type ends every object's header
        "handle_offset": handle_offset,
    }
