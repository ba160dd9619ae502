"""Keeping few of oneDNN's compiled products. Each shape has its own, which pins holes in the heap.

torch's caches and oneDNN's hold 1,024 by default. Each reads its size from the environment when
it is first used, and has no other setting. What is cached has no bearing on any result.
"""

from __future__ import annotations

import functools
import os

import torch

from ds_cpu import _internals

WITH_CONVOLUTIONS = 384  # each distinct one takes about eight entries
FOR_ONE_STEP = 64  # about the distinct products in a transformer's step
_SIDE = 32  # torch keeps smaller products to itself


@functools.cache
def limit(entries: int, has_bf16: bool) -> None:
    sizes = {"LRU_CACHE_CAPACITY": FOR_ONE_STEP, "ONEDNN_PRIMITIVE_CACHE_CAPACITY": entries}
    ours = {
        name: str(size)
        for name, size in sizes.items()
        if name not in os.environ and name.replace("ONEDNN", "DNNL") not in os.environ
    }
    os.environ.update(ours)
    try:
        square = torch.ones(_SIDE, _SIDE, dtype=torch.float32, device="cpu")
        if _internals.mkldnn_linear:
            _internals.mkldnn_linear(square, square, None, "none", [], "")
        if has_bf16:  # torch has another cache for these
            square.bfloat16() @ square.bfloat16()
    finally:
        for name in ours:
            del os.environ[name]
