"""Reading safetensors a piece at a time, so that memory never holds a whole file."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

_PIECE = 2**22  # elements read at once; mapped pages count as our memory until the file is closed
DTYPE_NAMES = {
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
_DTYPES = {code: dtype for dtype, code in DTYPE_NAMES.items()}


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

    def equals(self, other: Source) -> bool:
        return all(torch.equal(self.read(rows), other.read(rows)) for rows in self.pieces(None))


def list_tensors(path: Path, mapped: bool = False) -> dict[str, Source]:
    """With `mapped`, what is read shares one mapping of the file, which lasts while any does."""
    if path.suffix == ".bin":
        return _list_pickled(path)
    listed = _open(path)

    def source(name: str, entry: Any) -> Source:
        def read(rows: slice | None) -> Tensor:
            file = listed if mapped else _open(path)
            data: Tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
            return data

        if entry.get_dtype() not in _DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported type {entry.get_dtype()}")
        dtype = _DTYPES[entry.get_dtype()]
        return Source(torch.empty(entry.get_shape(), dtype=dtype, device="meta"), read)

    return {name: source(name, listed.get_slice(name)) for name in listed.keys()}  # noqa: SIM118


def _list_pickled(path: Path) -> dict[str, Source]:
    state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: Source(tensor.to("meta"), lambda rows, t=tensor: t[rows or ...].clone())  # type: ignore[misc]
        for name, tensor in state.items()
    }


def read_metadata(path: Path) -> dict[str, str]:
    with _open(path) as file:
        return dict(file.metadata() or {})


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
