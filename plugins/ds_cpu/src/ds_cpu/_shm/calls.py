"""A collective call as two integers, on which all ranks must agree. The layout is in shm.h."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed import DistBackendError, ReduceOp

from ds_cpu._native import DTYPE_CODES

Steps = Iterator[None]
"""A collective in progress. It yields before it blocks, so that another thread can take over."""

AGREE, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST = range(5)
NAMES = (
    *("barrier", "all_reduce", "reduce_scatter", "all_gather", "broadcast"),
    *("reduce", "gather", "scatter", "all_to_all"),
)

_REDUCIBLE = [*DTYPE_CODES, torch.float64, torch.int64, torch.int32]
_OTHER = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
_DTYPES = list(dict.fromkeys([*_REDUCIBLE, *_OTHER]))
DTYPE_BITS = {dtype: code << 8 for code, dtype in enumerate(_DTYPES)}

_KERNEL_OPS = ("SUM", "AVG", "MIN", "MAX")
_OPS = list(dict.fromkeys([*_KERNEL_OPS, *ReduceOp.RedOpType.__members__]))


class MismatchError(DistBackendError):
    """Ranks made different calls. No tensor has changed, and the group still works."""


class Call(NamedTuple):
    code: int
    length: int  # elements to reduce, or else bytes to move

    def __str__(self) -> str:
        kind = self.code >> 24 & 0xFF
        dtype, op = _DTYPES[self.code >> 8 & 0xFF], _OPS[self.code >> 16 & 0xFF]
        if kind == AGREE:
            return NAMES[kind]
        details = [str(dtype).removeprefix("torch.")]
        if "reduce" in NAMES[kind]:
            details += [f"{self.length} elements", op]
        elif NAMES[kind] != "all_to_all":
            details.append(f"{self.length // dtype.itemsize} elements")
        if NAMES[kind] in ("broadcast", "reduce", "gather", "scatter"):
            details.append(f"root {self.code >> 32}")
        return f"{NAMES[kind]}({', '.join(details)})"

    def without_data(self) -> Call:
        """The same call as a bare check of agreement."""
        return Call(self.code & ~0xFF, self.length)

    def mismatch(self, rank: int, peer: int, theirs: Call) -> MismatchError:
        return MismatchError(
            f"ds_shm: ranks disagree: rank {rank} called {self}, but rank {peer} called {theirs}"
        )


def op_name(op: Any) -> str:
    return str(getattr(op, "op", op).name)  # a ReduceOp wraps the enumeration's member


def code_of(kind: int, dtype: torch.dtype = torch.float32, op: str = "SUM", root: int = 0) -> int:
    # Byte 3 repeats the kind, so that it is still compared when byte 0 says to move no data.
    return kind | DTYPE_BITS[dtype] | _OPS.index(op) << 16 | kind << 24 | root << 32


def has_kernel(dtype: torch.dtype, op: str) -> bool:
    return dtype in _REDUCIBLE and op in _KERNEL_OPS and (op != "AVG" or dtype.is_floating_point)
