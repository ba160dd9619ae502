"""The library's structures, read from the declarations that it carries: see DS_STRUCT."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from ds_accel import DeviceError
from ds_cpu import _library

_CODES = {"int64_t": "q", "double": "d", "float": "f"}
_POINTER = "P"


class Structure:
    """`paths` name the fields in order, with a dot for one inside another structure."""

    def __init__(self, name: str) -> None:
        self.paths, codes = zip(*_fields(name), strict=True)
        self._name, self._struct = name, struct.Struct("".join(codes) + "0P")
        if self._struct.size != constant(f"{name}_size"):
            raise DeviceError(f"{name} has padding that Python cannot see; reorder its fields")
        keywords = [path.rpartition(".")[2] for path in self.paths]
        self._in_order = itemgetter(*keywords, keywords[0])  # a tuple, even for one field
        self._pointers = [index for index, code in enumerate(codes) if code == _POINTER]

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Every field must be given. A pointer is None, or anything with a `data_ptr()`."""
        *fields, _ = self._in_order(values)
        if len(values) != len(fields):
            raise TypeError(f"{self._name} has {self.paths}, not {tuple(values)}")
        for index in self._pointers:
            fields[index] = 0 if fields[index] is None else fields[index].data_ptr()
        return self._struct.pack(*fields)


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
