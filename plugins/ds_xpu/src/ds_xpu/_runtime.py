"""Compiling a kernel's source, and running it on torch's own SYCL queue."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ds_accel import KernelError
from ds_xpu import _toolchain

ENTRY = "entry"  # the name of a source's one kernel
ITEMS = 256  # in a work-group, at most


class Grid(NamedTuple):
    groups: int
    items: int = ITEMS
    local_floats: int = 0


def build(name: str, source: str, device: torch.device) -> int | None:
    """A handle for `submit`."""

    def compile_to(path: Path) -> None:
        _call("ds_compile", _queue(device), source.encode(), bytes(path))

    spirv, handle = _toolchain.cached(name, source, ".spv", compile_to).read_bytes(), c_void_p()
    symbol = f"__sycl_kernel_{ENTRY}".encode()
    _call("ds_load", _queue(device), spirv, len(spirv), symbol, ctypes.byref(handle))
    return handle.value


def submit(device: torch.device, handle: int | None, grid: Grid, arguments: bytes) -> None:
    if grid.groups:
        _call("ds_launch", _queue(device), handle, *grid, arguments, len(arguments))


def _queue(device: torch.device) -> int:
    # Fetched every time, since the current stream changes.
    return int(torch.xpu.current_stream(device.index).sycl_queue)


def _call(name: str, *arguments: Any) -> None:
    problem = _function(name, len(arguments))(*arguments)
    if problem is not None:
        raise KernelError(f"SYCL failed in {name}: {problem.decode(errors='replace')}")


@functools.cache
def _function(name: str, count: int) -> Any:
    library = ctypes.CDLL(str(_toolchain.shim()))
    return ctypes.CFUNCTYPE(c_char_p, *[c_void_p] * count)((name, library))
