"""What a collective asks of the ranks, and the terms that they must agree on. See shm.h."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ds_cpu._native import DTYPE_CODES

NAMES = (
    *("all_reduce", "reduce", "reduce_scatter"),
    *("all_gather", "gather", "broadcast", "scatter", "all_to_all"),
    *("barrier", "sparse_all_reduce"),
)
ALL_REDUCE, REDUCE, REDUCE_SCATTER = range(3)
ALL_GATHER, GATHER, BROADCAST, SCATTER, ALL_TO_ALL = range(3, 8)
BARRIER, SPARSE_ALL_REDUCE = range(8, 10)  # these move no data

SEND_PIECES = (REDUCE_SCATTER, SCATTER, ALL_TO_ALL)
RECEIVE_PIECES = (ALL_GATHER, GATHER, ALL_TO_ALL)

OPS = ("SUM", "AVG", "MIN", "MAX", "PRODUCT", "BAND", "BOR", "BXOR")
REDUCIBLE = (
    *DTYPE_CODES,
    *(torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)
_OTHER = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
_DTYPES = list(dict.fromkeys([*REDUCIBLE, *_OTHER]))
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


class MismatchError(DistBackendError):
    """Ranks made different calls. No tensor has changed, and the group still works."""


class Terms(NamedTuple):
    code: int
    length: int  # in bytes, of the longest piece that one rank gives another
    digest: int = 0  # of any further sizes

    @classmethod
    def of(
        cls,
        kind: int,
        dtype: torch.dtype = torch.float32,
        length: int = 0,
        op: str = "SUM",
        root: int = 0,
        digest: int = 0,
    ) -> Terms:
        code = kind | _DTYPE_CODES[dtype] << 8 | OPS.index(op) << 16 | root << 32
        return cls(code, length, digest)

    @property
    def kind(self) -> int:
        return self.code & 0xFF

    @property
    def op(self) -> str:
        return OPS[self.code >> 16 & 0xFF]

    @property
    def root(self) -> int:
        return self.code >> 32

    def __str__(self) -> str:
        if self.kind == BARRIER:
            return "a collective with invalid arguments" if self == REFUSED else NAMES[BARRIER]
        dtype = _DTYPES[self.code >> 8 & 0xFF]
        details = [str(dtype).removeprefix("torch.")]
        if self.kind != ALL_TO_ALL:
            details.append(f"{self.length // dtype.itemsize} elements")
        if self.kind <= REDUCE_SCATTER:
            details.append(self.op)
        if self.kind in (REDUCE, GATHER, BROADCAST, SCATTER):
            details.append(f"root {self.root}")
        return f"{NAMES[self.kind]}({', '.join(details)})"

    def mismatch(self, rank: int, peer: int, theirs: Terms) -> MismatchError:
        is_alike = theirs.digest == self.digest or REFUSED in (self, theirs)
        lists = "" if is_alike else ", on tensors of other number or sizes"
        return MismatchError(
            f"ds_shm: ranks disagree: rank {rank} called {self}, "
            f"but rank {peer} called {theirs}{lists}"
        )

    def imbalance(self) -> MismatchError:
        return MismatchError(
            f"ds_shm: ranks disagree: in {self}, the size that one rank sends to another is not "
            "the size that the other expects"
        )


REFUSED = Terms.of(BARRIER, digest=1)
"""What a rank sends in place of a call that it has refused. Only another refusal matches it."""


class Exchange(NamedTuple):
    """One round of a collective. Each side is its tensors laid end to end.

    A side with a piece for each rank has equal pieces, unless their sizes are given, in bytes.
    An exchange works in place when `targets` is `sources`.
    """

    terms: Terms
    sources: Sequence[Tensor] = ()
    targets: Sequence[Tensor] = ()
    sent: Sequence[int] | None = None
    received: Sequence[int] | None = None


Plan = Iterable[Exchange]
"""A whole collective. One that is a generator does its own work between the exchanges."""


def digest_of(tensors: Iterable[Tensor]) -> int:
    # Tuples of integers hash alike in every process.
    return hash(tuple((_DTYPE_CODES[tensor.dtype], tensor.numel()) for tensor in tensors))
