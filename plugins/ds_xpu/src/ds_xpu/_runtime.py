"""Launching our kernels on torch's own SYCL queue."""

from __future__ import annotations

import ctypes
import functools
import re
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_accel import KernelError
from ds_xpu import _toolchain

GROUP_SIZE = 256

_NAMES = ("sum_squares", "count_step", "update", "packbits", "unpackbits")
_SOURCE = (_toolchain.SOURCES / "kernels.cpp").read_text()
_TYPES: dict[str, Any] = {"i64": ctypes.c_int64, "float": ctypes.c_float}


class _Arguments(ctypes.Structure):
    """As kernels.cpp declares it."""

    __slots__ = ()  # so that a name which is not a field raises
    _fields_ = tuple(
        (name, _TYPES[kind])
        for declaration in _SOURCE.partition("struct Arguments {")[2]
        .partition(";\n}")[0]
        .split(";")
        for kind, *names in [re.findall(r"\w+", declaration)]
        for name in names
    )


def launch(name: str, device: torch.device, groups: int, **fields: float | Tensor | None) -> None:
    """Fields that are None or left out are zero."""
    values = {k: v.data_ptr() if isinstance(v, Tensor) else v or 0 for k, v in fields.items()}
    packed = bytes(_Arguments(**values))
    _call(
        "ds_launch", _queue(device), kernels(device)[name], groups, GROUP_SIZE, packed, len(packed)
    )


@functools.cache
def kernels(device: torch.device) -> dict[str, int]:
    def compile_to(path: Path) -> None:
        _call("ds_compile", _queue(device), _SOURCE.encode(), bytes(path))

    spirv = _toolchain.cached("kernels.cpp", ".spv", compile_to).read_bytes()
    names = (c_char_p * len(_NAMES))(*(f"__sycl_kernel_{name}".encode() for name in _NAMES))
    handles = (c_void_p * len(_NAMES))()
    _call("ds_load", _queue(device), spirv, len(spirv), names, len(_NAMES), handles)
    return dict(zip(_NAMES, handles, strict=True))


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
