"""Launching our kernels on torch's own SYCL queue."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_accel import KernelError
from ds_xpu import _toolchain

GROUP_SIZE = 256

_NAMES = ("sum_squares", "count_step", "update", "packbits", "unpackbits")
_ARGUMENTS = struct.Struct("8Q10f")  # `Arguments` in kernels.cpp


def launch(
    name: str,
    device: torch.device,
    groups: int,
    whole: Sequence[int | Tensor | None],
    real: Sequence[float] = (),
) -> None:
    numbers = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in whole]
    packed = _ARGUMENTS.pack(*numbers, *[0] * (8 - len(numbers)), *real, *[0] * (10 - len(real)))
    _call(
        "ds_launch", _queue(device), kernels(device)[name], groups, GROUP_SIZE, packed, len(packed)
    )


@functools.cache
def kernels(device: torch.device) -> dict[str, int]:
    def compile_to(path: Path) -> None:
        source = (_toolchain.SOURCES / "kernels.cpp").read_bytes()
        _call("ds_compile", _queue(device), source, bytes(path))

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
