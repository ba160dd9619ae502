"""fp32 matrix products through oneDNN, where torch's default leaves half the processor idle.

torch gives them to MKL, which does not use AVX-512 on AMD. oneDNN, which torch also ships, does.
The arithmetic is still fp32; only the order of the additions differs.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_cpu import _internals
from ds_cpu._overrides import Kernel, Wrappers

_WORTH_SWITCHING = 2**22  # multiplications
_THINNEST = 16
_ZEN_5 = 26  # Zen 4, family 25, runs AVX-512 on 256-bit units, and gains nothing
_CPUINFO = Path("/proc/cpuinfo")


def is_needed() -> bool:
    return (
        _amd_family() >= _ZEN_5
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and bool(WRAPPERS)
    )


def _amd_family() -> int:
    """0 for other makers, or if Linux does not say."""
    try:
        with _CPUINFO.open() as file:
            found = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", file.read(4096))
    except OSError:
        return 0
    return int(found[1]) if found else 0


def _suits(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.ndim == right.ndim == 2
        and left.shape[1] == right.shape[0]
        and left.numel() * right.shape[1] >= _WORTH_SWITCHING
        and min(*left.shape, *right.shape) >= _THINNEST
        and (right.is_contiguous() or right.t().is_contiguous())
        and _internals.mkldnn_is_enabled()
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    return _internals.mkldnn_linear(left, right.t(), bias, "none", [], "")


def _mm(original: Kernel) -> Kernel:
    def run(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _product(left, right, None) if _suits(left, right) else original(keys, left, right)

    return run


def _addmm(original: Kernel) -> Kernel:
    def run(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        is_row = bias.shape == right.shape[1:] and bias.is_contiguous()
        if not scales and is_row and bias.dtype == torch.float32 and _suits(left, right):
            return _product(left, right, bias)
        return original(keys, bias, left, right, **scales)

    return run


WRAPPERS: Wrappers = {"mm": _mm, "addmm": _addmm} if _internals.mkldnn_linear else {}
