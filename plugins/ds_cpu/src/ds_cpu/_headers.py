"""Noticing that any of many tensors has moved or changed its layout, in one native call."""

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
    """A test that it is given these very tensors, unchanged. None if this torch cannot serve."""
    if not (queries := _queries()):
        return None
    headers = list(map(_internals.header_of, tensors))
    capacity = sum(_FIXED_FACTS + 2 * tensor.ndim for tensor in tensors)
    table, facts = Table(headers), Table([0] * capacity)
    values = {"headers": table, "count": len(headers), "facts": facts, "capacity": capacity}
    call = functools.partial(_describe(), structure("ds_headers_args").pack(**queries, **values))
    if call() != capacity:
        return None
    before = bytes(facts.memory)

    def unchanged(given: Sequence[Any], kept_alive: object = table) -> bool:
        try:  # first, since only the headers of living tensors may be read
            if list(map(_internals.header_of, given)) != headers:
                return False
        except AttributeError:
            return False
        return call() == capacity and facts.memory == before

    return unchanged


@functools.cache
def _describe() -> Any:
    # It keeps the GIL, so that no other thread can change a tensor meanwhile.
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(("ds_describe_tensors", library()))


class _Function(int):
    data_ptr = int.__int__


@functools.cache
def _queries() -> dict[str, _Function] | None:
    if not (_internals.TORCH_LIBRARY and _internals.shows_headers):
        return None
    torch_library = ctypes.CDLL(_internals.TORCH_LIBRARY)
    names = [path for path in structure("ds_headers_args").paths if path.startswith("get_")]
    try:
        functions = {name: torch_library[f"aoti_torch_{name}"] for name in names}
    except AttributeError:
        return None
    return {n: _Function(ctypes.cast(f, ctypes.c_void_p).value or 0) for n, f in functions.items()}
