"""FSDP's collectives, with a record of their order and with buffers that are reused."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel import DsAccelError
from ds_train import _internals
from ds_train._internals import fsdp

DIFFERENT_UNITS = (
    "ranks ran different blocks of the model, which stages 2 and 3 cannot shard apart; make the "
    "same calls on every rank, and name the blocks that all of them run in prepare(units=...)"
)


@contextlib.contextmanager
def explaining_mismatch(explanation: str = DIFFERENT_UNITS) -> Iterator[None]:
    """For backends that notice when ranks call different collectives."""
    try:
        yield
    except dist.DistBackendError as error:
        if "ranks disagree" in str(error):
            raise DsAccelError(explanation) from error
        raise


class Communication:
    """`route` is a hash of the collectives so far. FSDP trusts it to be the same on all ranks."""

    def __init__(self, modules: Sequence[Any], device: torch.device) -> None:
        self.route = 0
        self._storages: list[torch.UntypedStorage] = []
        for number, module in enumerate(modules, start=1):
            gather = _Recorded(fsdp.DefaultAllGather(), self, 2 * number)
            scatter = _Recorded(fsdp.DefaultReduceScatter(), self, 2 * number + 1)
            if device.type == "cpu" and _internals.counts_uses():
                gather.allocators = itertools.repeat(self._allocate)
                # A reduction asks for its input and then its output. That one lives on as the
                # gradients, so it is left to malloc, where it can replace weights just freed.
                scatter.allocators = itertools.cycle([self._allocate, next(scatter.allocators)])
            module.set_custom_all_gather(gather)
            module.set_custom_reduce_scatter(scatter)

    def _allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Devices have a caching allocator, but malloc often cannot reuse an aligned hole of the
        same size, so the heap would grow by whole models."""
        needed = math.prod(size) * dtype.itemsize
        for storage in self._storages:
            if storage.nbytes() == needed and _internals.is_unused(storage):
                break
        else:
            storage = torch.UntypedStorage(needed, device=device)
            self._storages.append(storage)
        return torch.empty(0, dtype=dtype, device=device).set_(storage).view(*size)


class _Recorded:
    def __init__(self, collective: Any, record: Communication, number: int) -> None:
        self._collective, self._record, self._number = collective, record, number
        self.allocators: Iterator[Callable[..., Tensor]] = itertools.repeat(collective.allocate)

    def allocate(self, size: Sequence[Any], **where: Any) -> Tensor:
        return next(self.allocators)(size, **where)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._record.route = (self._record.route * 1_000_003 + self._number) % (2**31 - 1)
        with explaining_mismatch():
            return self._collective(*args, **kwargs)
