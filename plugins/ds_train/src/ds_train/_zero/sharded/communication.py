"""FSDP's collectives, with a record of their order and with buffers that are reused."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel import DsAccelError
from ds_train import _internals
from ds_train._internals import fsdp
from ds_train._zero.sharded.host_memory import Pool

DIFFERENT_UNITS = (
    "ranks ran different blocks of the model, which stages 2 and 3 cannot shard apart; make the "
    "same calls on every rank, and name the blocks that all of them run in prepare(units=...)"
)
if torch.__version__ < "2.13":
    DIFFERENT_UNITS += "; before torch 2.13, all ranks must also use the same parameters"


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

    def __init__(self, units: Sequence[fsdp.Unit], device: torch.device) -> None:
        self.route = 0
        buffers, weights = Pool(), Pool()
        is_stage_2 = not any(unit.frees_after_forward for unit in units)
        for number, unit in enumerate(units, start=1):
            gather = _Recorded(fsdp.DefaultAllGather(), self, 2 * number)
            scatter = _Recorded(fsdp.DefaultReduceScatter(), self, 2 * number + 1)
            if device.type == "cpu" and _internals.counts_uses():
                gather.allocators = itertools.repeat(buffers.tensor)
                # A reduction asks for its input and then its output. That one lives on as the
                # gradients, in the place of weights that the backward pass has just freed.
                scatter.allocators = itertools.cycle([buffers.tensor, weights.borrow])
                if is_stage_2:
                    unit.gather_into(weights.storages)
            unit.module.set_custom_all_gather(gather)
            unit.module.set_custom_reduce_scatter(scatter)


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
