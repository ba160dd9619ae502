"""Writing safetensors a tensor at a time, so that memory never holds a whole file."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ds_accel.weights._source import DTYPE_NAMES

_LINE = 64  # bytes in a cache line


def write_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """So that each tensor is as well aligned as its size allows, for kernels that map the file."""
    return sorted(tensors, key=lambda name: (-math.gcd(_size(tensors[name]), _LINE), name))


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """What comes before the tensors' bytes. The library's own writer needs them all at once."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name in write_order(tensors):
        tensor = tensors[name]
        if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise ValueError(f"safetensors cannot hold {name}, a {tensor.layout} {tensor.dtype}")
        end = start + _size(tensor)
        code = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % _LINE)
    return len(text).to_bytes(8, "little") + text


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
