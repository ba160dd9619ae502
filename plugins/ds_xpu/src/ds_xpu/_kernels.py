"""Finding each op's kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ds_xpu import _adam, _launcher, _layers, _products

_OPTIMIZERS = {"adam": _adam.SyclAdam, "lean_adamw": _adam.SyclLeanAdamW}


def load(op: str, format: str | None) -> Any:
    _try_the_toolchain()
    if op in _OPTIMIZERS:
        return _OPTIMIZERS[op]
    steps = getattr(_layers, op, None) or getattr(_products, op, None)
    return _launcher.Kernel(f"{op}[{format}]" if format else op, steps)


@functools.cache
def _try_the_toolchain() -> None:
    """A failure as a kernel loads falls back, which it could not do once a step has begun."""
    device = torch.device("xpu", torch.xpu.current_device())
    no_bits = torch.empty(0, dtype=torch.uint8, device="cpu")
    _launcher.prepare("unpackbits", {"device": device, "source": no_bits, "out": None, "count": 0})
