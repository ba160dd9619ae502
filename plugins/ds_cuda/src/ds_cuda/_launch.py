"""What every launch needs."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in _kernels/floats.py


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as kernels take it: see _kernels/floats.py."""
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor


def stored_or_none(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """Triton compiles a kernel without the steps whose tensors are None."""
    return None if tensor is None else stored(tensor)


def power_of_two(count: int) -> int:
    """The lowest that is at least `count`."""
    return 1 << (count - 1).bit_length()


def uses_matrix_units(tensor: torch.Tensor) -> bool:
    """Without them, `tl.dot` keeps its operands in registers, and only small tiles fit."""
    if tensor.dtype == torch.float32:  # they would round it to tf32
        return False
    return not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device)[0] >= 8


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.index is None or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)
