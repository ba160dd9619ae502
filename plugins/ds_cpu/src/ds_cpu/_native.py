"""Calling the native library on torch's tensors and with torch's threads."""

from __future__ import annotations

import ctypes
import functools
import warnings
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from ds_accel import FallbackWarning
from ds_cpu._library import library

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in ds_cpu.h


@functools.cache
def function(name: str, argument_count: int) -> Callable[..., None]:
    """An exported function. Every argument is a pointer or a 64-bit integer."""
    _borrow_threads()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)((name, library()))


def run(name: str, kernels: int, *fields: Tensor | int | None) -> None:
    """Call `name(kernels, structure, threads)`. Every field is a pointer or a 64-bit integer."""
    values = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    structure = array("q", values)
    function(name, 3)(kernels, structure.buffer_info()[0], torch.get_num_threads())


@functools.cache
def _borrow_threads() -> None:
    # A lookup through torch's own handle finds whichever OpenMP runtime it was linked with.
    through_torch = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_num_threads", "omp_get_thread_num")
    if all(hasattr(through_torch, name) for name in names):
        library().ds_use_openmp(*(getattr(through_torch, name) for name in names))
    else:
        message = "this torch has no OpenMP runtime, so ds-accel's CPU kernels use one thread"
        warnings.warn(message, FallbackWarning, stacklevel=2)
