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


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.index is None or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)
