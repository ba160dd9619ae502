"""What every launch needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from ds_accel.contracts import op_named

Given = SimpleNamespace
BLOCK = 1024
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in _kernels/floats.py


def by_name(op: str) -> Callable[[Callable[[Given], None]], Callable[..., None]]:
    """Makes a kernel of a function of the op's operands and sizes, as attributes."""
    declared = functools.cache(lambda: op_named(op))

    def decorate(function: Callable[[Given], None]) -> Callable[..., None]:
        def kernel(*operands: Any) -> None:
            with on_device(operands[0].device):
                function(Given(**declared().by_name(*operands)))

        return kernel

    return decorate


def launch(kernel: Any, grid: tuple[int, ...], given: Given, **others: Any) -> None:
    """Each argument is the value of that name, and a constant's name may be in capitals."""
    values = vars(given) | others
    arguments = (values[name if name in values else name.lower()] for name in kernel.arg_names)
    options = {name: value for name, value in others.items() if name.startswith("num_")}
    kernel[grid](*map(_stored, arguments), **options)


def _stored(value: Any) -> Any:
    """As kernels take it: see _kernels/floats.py. Triton leaves out the steps for a None."""
    if isinstance(value, torch.Tensor):
        return value.view(torch.uint16) if value.dtype == torch.bfloat16 else value
    return DTYPE_CODES[value] if isinstance(value, torch.dtype) else value


def whole_rows(size: int) -> dict[str, int]:
    """The block that holds a row, and the warps that keep it in registers."""
    block = power_of_two(size)
    return {"BLOCK": block, "num_warps": max(1, min(16, block // 256))}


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
