"""Writing safetensors a tensor at a time, so that memory never holds a whole file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ds_accel.weights import DTYPE_NAMES


def write_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """The widest types come first, so that every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """What comes before the tensors' bytes. The library's own writer needs them all at once."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name in write_order(tensors):
        tensor = tensors[name]
        if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise ValueError(f"safetensors cannot hold {name}, a {tensor.layout} {tensor.dtype}")
        end = start + tensor.numel() * tensor.element_size()
        code = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
