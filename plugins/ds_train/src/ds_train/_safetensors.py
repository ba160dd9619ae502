"""Reading and writing safetensors a piece at a time, so that memory never holds a whole file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_PIECE = 2**22  # elements read at once; mapped pages count as our memory until the file is closed
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclasses.dataclass(frozen=True)
class Source:
    """A tensor that has not been read. `read` takes rows, or None for all of it."""

    like: Tensor  # on the meta device
    read: Callable[[slice | None], Tensor]
    in_pieces: bool = True

    def pieces(self, rows: slice | None) -> list[slice | None]:
        if not (self.in_pieces and self.like.ndim and self.like.numel()):
            return [rows]
        start, stop, _ = (rows or slice(None)).indices(len(self.like))
        step = max(1, _PIECE // self.like[0].numel())
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

    def read_into(self, target: Tensor, rows: slice | None) -> None:
        """`target` has room for just those rows."""
        first = rows.start if rows else 0
        for piece in self.pieces(rows):
            part = target if piece is None else target[piece.start - first : piece.stop - first]
            part.copy_(self.read(piece))


def list_tensors(path: Path) -> dict[str, Source]:
    def source(name: str, entry: Any) -> Source:
        def read(rows: slice | None) -> Tensor:
            with _open(path) as file:
                data: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
                return data

        if entry.get_dtype() not in _DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported type {entry.get_dtype()}")
        dtype = _DTYPES[entry.get_dtype()]
        return Source(torch.empty(entry.get_shape(), dtype=dtype, device="meta"), read)

    with _open(path) as file:
        return {name: source(name, file.get_slice(name)) for name in file.keys()}  # noqa: SIM118


def read_metadata(path: Path) -> dict[str, str]:
    with _open(path) as file:
        return dict(file.metadata() or {})


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def write_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """The widest types come first, so that every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """What comes before the tensors' bytes. The library's own writer needs them all at once."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name in write_order(tensors):
        tensor = tensors[name]
        if tensor.dtype not in _CODES or tensor.layout != torch.strided:
            raise ValueError(f"safetensors cannot hold {name}, a {tensor.layout} {tensor.dtype}")
        end = start + tensor.numel() * tensor.element_size()
        code = _CODES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
