"""Calling the native library on torch's tensors and with torch's threads."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Callable

import torch

from ds_accel import FallbackWarning
from ds_cpu._library import library

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in ds_cpu.h


@functools.cache
def function(name: str, argument_count: int) -> Callable[..., None]:
    """An exported function. Every argument is a 64-bit integer, a pointer or a packed structure."""
    _borrow_threads()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)((name, library()))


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
