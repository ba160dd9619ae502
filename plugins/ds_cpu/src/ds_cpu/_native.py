"""Calling the native library on torch's tensors and with torch's threads."""

from __future__ import annotations

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ds_accel import FallbackWarning
from ds_cpu import _internals
from ds_cpu._library import library
from ds_cpu._structures import structure, text

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in ds_cpu.h

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
_CHAIN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

Bound = Callable[[], object]


class _Call:
    """An entry point with its arguments. It keeps alive whatever they point to."""

    __slots__ = ("_pointees", "function", "packed")

    def __init__(self, function: Any, packed: bytes, pointees: object) -> None:
        self.function, self.packed, self._pointees = function, packed, pointees

    def __call__(self) -> None:
        _check(self.function(self.packed, torch.get_num_threads()))

    @staticmethod
    def chain(calls: Sequence[_Call]) -> Bound:
        """The calls in order, as one call with one parallel region."""
        calls = list(calls)
        links = (_Link * len(calls))(*(_Link(call.function, call.packed) for call in calls))
        run_chain = _CHAIN(("ds_run_chain", library()))
        return lambda: _check(run_chain(links, len(calls), torch.get_num_threads()))


class _Link(ctypes.Structure):
    _fields_ = (("entry", _ENTRY), ("args", ctypes.c_char_p))


def _check(shortfall: int) -> None:
    if shortfall:
        raise MemoryError(f"a CPU kernel could not get {shortfall} bytes of scratch memory")


class Native:
    """One variant's entry points. `native.name(field=value, ...)` packs a call, and returns it."""

    def __init__(self, variant: str) -> None:
        self.variant, _, self.extension = variant.partition("-")

    def __getattr__(self, name: str) -> Callable[..., Bound]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name, self.variant)
        arguments = structure(text(f"ds_{name}_takes"))
        bind = arguments.function_of(
            "call_(entry_, packed, pointers)", call_=_Call, entry_=function
        )
        vars(self)[name] = bind
        return bind


class Table:
    """Addresses or counts, for a pointer field. A single number makes as many zeros."""

    def __init__(self, numbers: Sequence[int] | int) -> None:
        self.memory = bytearray(
            8 * numbers if isinstance(numbers, int) else struct.pack(f"{len(numbers)}Q", *numbers)
        )
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def data_ptr(self) -> int:
        return self._address


def threaded(variant: str) -> Native:
    _borrow_threads()
    return Native(variant)


def _function(name: str, variant: str) -> Any:
    return _ENTRY((f"ds_{name}_{variant}", library()))


@functools.cache
def _borrow_threads() -> None:
    # A lookup through torch's own handle finds whichever OpenMP runtime it was linked with.
    through_torch = _internals.TORCH_LIBRARY and ctypes.CDLL(_internals.TORCH_LIBRARY)
    names = ("GOMP_parallel", "omp_get_num_threads", "omp_get_thread_num")
    if all(hasattr(through_torch, name) for name in names):
        library().ds_use_openmp(*(getattr(through_torch, name) for name in names))
    else:
        message = "this torch has no OpenMP runtime, so ds-accel's CPU kernels use one thread"
        warnings.warn(message, FallbackWarning, stacklevel=2)
