"""Checking a collective's arguments. A call that is refused here has moved no data."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ds_accel.tensors import overlaps_itself
from ds_cpu._shm.calls import REDUCIBLE


class RefusedError(ValueError, RuntimeError):
    """It is a RuntimeError too, because programs written for gloo catch that."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem if problem.startswith("ds_shm") else f"ds_shm {problem}")


def check(read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
    for tensor in written if read is written else (*read, *written):
        if not tensor.is_cpu:
            raise RefusedError(f"takes CPU tensors, not one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise RefusedError("takes dense tensors here, not sparse, quantized or nested ones")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise RefusedError(f"takes plain tensors, not a {type(tensor).__name__}")
        check_memory(tensor)
    for tensor in written:
        if overlaps_itself(tensor):
            raise RefusedError("cannot write to an expanded or unfolded tensor; clone it first")


def check_memory(tensor: Tensor) -> None:
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise RefusedError("was given a tensor whose memory has been freed")


def check_pieces(whole: Sequence[Tensor], piece: Tensor, count: int) -> None:
    """`whole` must hold `count` pieces like `piece`: in one tensor, or in one tensor each."""
    wanted = [piece.numel() * count] if len(whole) == 1 else [piece.numel()] * count
    if [t.numel() for t in whole] != wanted or any(t.dtype != piece.dtype for t in whole):
        found = ", ".join(f"{tensor.numel()} of {tensor.dtype}" for tensor in whole) or "nothing"
        raise RefusedError(f"needs {count} x {piece.numel()} of {piece.dtype}, not {found}")


def check_count(tensors: Sequence[object], count: int, what: str) -> None:
    if len(tensors) != count:
        raise RefusedError(f"needs {count} {what} here, not {len(tensors)}")


def check_root(root: int, size: int) -> None:
    if not 0 <= root < size:
        raise RefusedError(f"needs a root in its group of {size}, not root {root}")


def shared_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    if len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
        raise RefusedError(f"needs tensors of one dtype here, not {sorted(map(str, dtypes))}")
    return tensors[0].dtype


def reduced_as(dtype: torch.dtype, op: str) -> torch.dtype:
    """The type that the kernel works in: a complex sum is a sum of real numbers."""
    real = dtype.to_real() if dtype.is_complex and op in ("SUM", "AVG") else dtype
    refused = ("BAND", "BOR", "BXOR") if real.is_floating_point else ("AVG",)
    if real not in REDUCIBLE or op in (*refused, "PREMUL_SUM"):
        raise RefusedError(f"cannot reduce {dtype} with {op}")
    return real


def only(tensors: Sequence[Tensor]) -> Tensor:
    check_count(tensors, 1, "tensor")
    return tensors[0]


def split_bytes(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The size of each rank's piece. `rows` divide the first dimension; if empty, equally."""
    length = tensor.shape[0] if tensor.dim() else 1
    shares = list(map(operator.index, rows)) or [length // size] * size
    if len(shares) != size or sum(shares) != length or min(shares) < 0:
        how = f"as {list(rows)}" if rows else "equally"
        raise RefusedError(f"cannot split {length} rows {how} among {size} ranks")
    row_bytes = tensor.nbytes // max(length, 1)
    return [share * row_bytes for share in shares]
