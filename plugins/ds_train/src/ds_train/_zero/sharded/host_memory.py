"""Memory that FSDP's buffers on the CPU reuse from step to step.

Devices have a caching allocator, but malloc often cannot reuse an aligned hole of the same size,
so the heap would grow by whole models.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ds_train import _internals

_ALIGNMENT = 64


class Pool:
    """A block is free again once no tensor, and no slice of it, refers to it."""

    def __init__(self) -> None:
        self._blocks: list[UntypedStorage] = []
        self._remnant: tuple[UntypedStorage, int] | None = None  # a block, and how much is taken

    def tensor(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _over(self._block(math.prod(size) * dtype.itemsize), size, dtype)

    def storages(self, sizes: Sequence[int]) -> list[UntypedStorage]:
        """Slices of one block."""
        starts = list(accumulate(map(_aligned, sizes), initial=0))
        block: Any = self._block(starts.pop())
        return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]

    def borrow(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor in part of a free block, if there is one. It never adds to the pool."""
        needed = math.prod(size) * dtype.itemsize
        block: Any
        block, start = self._remnant or (None, 0)
        if block is None or _internals.is_unused(block) or start + needed > block.nbytes():
            fitting = [b for b in self._blocks if b.nbytes() >= needed and _internals.is_unused(b)]
            block, start = min(fitting, key=UntypedStorage.nbytes, default=None), 0
        if block is None or not needed:
            return torch.empty(*size, dtype=dtype, device=device)
        self._remnant = block, start + _aligned(needed)
        return _over(block[start : start + needed], size, dtype)

    def _block(self, size: int) -> UntypedStorage:
        for block in self._blocks:
            if block.nbytes() == size and _internals.is_unused(block):
                if self._remnant and self._remnant[0] is block:
                    self._remnant = None
                return block
        self._blocks.append(UntypedStorage(size, device="cpu"))
        return self._blocks[-1]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _over(storage: UntypedStorage, size: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(*size)
