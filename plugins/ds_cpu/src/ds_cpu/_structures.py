"""The library's structures, read from the declarations that it carries: see DS_STRUCT."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from ds_accel import DeviceError
from ds_cpu import _library

_CODES = {"int64_t": "q", "double": "d", "float": "f"}
_POINTER = "P"


class Structure:
    """`paths` name the fields in order, with a dot for one inside another structure.

    `pack` takes the fields as keywords, and ignores any others. A pointer is anything with a
    `data_ptr()`, or else is None or left out.
    """

    def __init__(self, name: str) -> None:
        self.paths, codes = zip(*_fields(name), strict=True)
        self._struct = struct.Struct("".join(codes) + "0P")
        if self._struct.size != constant(f"{name}_size"):
            raise DeviceError(f"{name} has padding that Python cannot see; reorder its fields")
        self._fields = [(p.rpartition(".")[2], c) for p, c in zip(self.paths, codes, strict=True)]

    @functools.cached_property
    def pack(self) -> Callable[..., bytes]:
        return self.function_of("packed")

    def function_of(self, result: str, **names: object) -> Callable[..., Any]:
        """A function of the fields, whose `result` may use `packed`, `pointers` and `names`.

        It is compiled, as a dataclass's methods are, since a decoded token makes hundreds of calls.
        """
        values = ", ".join(
            f"0 if {name} is None else {name}.data_ptr()" if code == _POINTER else name
            for name, code in self._fields
        )
        pointers = ", ".join(name for name, code in self._fields if code == _POINTER)
        body = result.replace("packed", f"pack_({values})").replace("pointers", f"[{pointers}]")
        keywords = ", ".join(name + "=None" * (code == _POINTER) for name, code in self._fields)
        names["pack_"] = self._struct.pack
        function: Callable[..., Any] = eval(f"lambda *, {keywords}, **others_: {body}", names)
        return function


structure = functools.cache(Structure)


@functools.cache
def constant(symbol: str) -> int:
    return ctypes.c_int64.in_dll(_library.library(), symbol).value


def text(symbol: str) -> str:
    first = ctypes.c_char.in_dll(_library.library(), symbol)
    return ctypes.string_at(ctypes.addressof(first)).decode()


def _fields(name: str) -> Iterator[tuple[str, str]]:
    for declaration in filter(str.strip, text(f"{name}_fields").split(";")):
        kind = re.findall(r"\w+", declaration.split(",")[0])[-2]
        for declarator in declaration.split(","):
            field = re.findall(r"\w+", declarator)[-1]
            if "*" in declarator or kind in _CODES:
                yield field, _POINTER if "*" in declarator else _CODES[kind]
            else:
                yield from ((f"{field}.{inner}", code) for inner, code in _fields(kind))
