"""Reusing FSDP's communication buffers on the host.

Devices have a caching allocator. On the host, each block's buffers would come fresh from malloc,
which often cannot reuse an aligned hole of the same size, so the heap would grow by whole models.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)


class BufferPool:
    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def serve(self, unit: Any) -> None:
        gather: Any = DefaultAllGather()
        scatter: Any = DefaultReduceScatter()
        # A reduction asks for its input and then its output. That one lives on as the gradients,
        # so it is left to malloc, where it can take the place of weights that were just freed.
        allocators = itertools.cycle([self._allocate, scatter.allocate])
        gather.allocate = self._allocate
        scatter.allocate = lambda size, **where: next(allocators)(size, **where)
        unit.set_custom_all_gather(gather)
        unit.set_custom_reduce_scatter(scatter)

    def _allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        needed = math.prod(size) * dtype.itemsize
        for storage in self._storages:
            if storage.nbytes() == needed and torch._C._storage_Use_Count(storage._cdata) == 1:
                break
        else:
            storage = torch.UntypedStorage(needed, device=device)
            self._storages.append(storage)
        return torch.empty(0, dtype=dtype, device=device).set_(storage).view(*size)
