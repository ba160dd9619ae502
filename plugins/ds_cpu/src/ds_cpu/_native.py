"""Calling the native library on torch's tensors and with torch's threads."""

from __future__ import annotations

import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

from ds_accel import FallbackWarning
from ds_cpu import _internals
from ds_cpu._library import library
from ds_cpu._structures import structure, text

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in ds_cpu.h


Bound = Callable[[], object]


class Native:
    """One variant's entry points. `native.name(field=value, ...)` packs a call, and returns it."""

    def __init__(self, variant: str) -> None:
        self.variant = variant

    def __getattr__(self, name: str) -> Callable[..., Bound]:
        if name.startswith("_"):
            raise AttributeError(name)
        function, get_threads = _function(name, self.variant), torch.get_num_threads

        def run(packed: bytes, kept_alive: object) -> None:
            function(packed, get_threads())

        arguments = structure(text(f"ds_{name}_takes"))
        bind = arguments.function_of(
            "bound_(run_, packed, pointers)", bound_=functools.partial, run_=run
        )
        vars(self)[name] = bind
        return bind


class Table:
    """Addresses or counts, for a pointer field."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.memory = bytearray(struct.pack(f"{len(numbers)}Q", *numbers))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def data_ptr(self) -> int:
        return self._address


class Kernel:
    """`binding` takes a `Native` and the op's operands."""

    def __init__(self, binding: Callable[..., Bound], native: Native) -> None:
        self.bind = functools.partial(binding, native)

    def __call__(self, *operands: Any) -> None:
        self.bind(*operands)()


def load(module: str, op: str, variant: str) -> Any:
    """The module has a binding named after the op, or for an optimizer, a class."""
    found, native = getattr(import_module(f"ds_cpu._kernels.{module}"), op), Native(variant)
    _borrow_threads()
    return functools.partial(found, native) if isinstance(found, type) else Kernel(found, native)


def _function(name: str, variant: str) -> Callable[[bytes, int], None]:
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
    return prototype((f"ds_{name}_{variant}", library()))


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
