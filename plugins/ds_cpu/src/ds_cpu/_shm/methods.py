"""The group's methods that go round torch's dispatcher, when nothing there would take notice."""

# torch's stubs list each overload, and our methods take them all.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import AllreduceOptions, BroadcastOptions
from torch.distributed.distributed_c10d import (
    AllgatherOptions,
    AllToAllOptions,
    ReduceScatterOptions,
)

from ds_cpu._internals import compiler_tracks_works, dispatch_modes, is_profiling, untraced
from ds_cpu._shm import calls
from ds_cpu._shm.bare_options import BareOptions
from ds_cpu._shm.dispatch import OP_NAMES
from ds_cpu._shm.plans import Planner
from ds_cpu._shm.sequencer import Sequencer
from ds_cpu._shm.shortcut import shortcut
from ds_cpu._shm.work import ShmWork

_NO_TIMEOUT = timedelta(milliseconds=-1)
_PLAIN = (Tensor, torch.nn.Parameter)


class FastMethods(BareOptions):
    """Each takes the form of call that torch.distributed makes, and leaves the others to torch."""

    def _serve_with(self, planner: Planner, sequencer: Sequencer) -> None:
        self.planner, self.sequencer = planner, sequencer
        self._all_reduce = shortcut(
            sequencer, calls.ALL_REDUCE, lambda t, op, _: planner.all_reduce([t], OP_NAMES[op])
        )
        self._all_gather = shortcut(
            sequencer,
            calls.ALL_GATHER,
            lambda t, _, source: planner.all_gather([[t]], [source]),
            tells_autograd=True,
        )
        self._reduce_scatter = shortcut(
            sequencer,
            calls.REDUCE_SCATTER,
            lambda t, op, source: planner.reduce_scatter([t], [[source]], OP_NAMES[op]),
            tells_autograd=True,
        )
        # What ds_accel.distributed.inference_all_reduce looks for
        self.inference_all_reduce = shortcut(
            sequencer,
            calls.ALL_REDUCE,
            lambda t, op, _: planner.all_reduce([t], _name_of(op)),
            tells_autograd=True,
        )

    @untraced
    def allreduce(self, *values: Any, **options: Any) -> Any:
        if len(values) == 2 and type(opts := values[1]) is AllreduceOptions and not options:
            tensors = values[0]
            if type(tensors) is list and len(tensors) == 1 and _is_direct(tensors[0], opts):
                work = self._all_reduce(tensors[0], _op(opts), None, opts.asyncOp)
                return _returned(work, tensors[0], opts)
        return super().allreduce(*values, **options)

    @untraced
    def all_gather_single(self, *values: Any, **options: Any) -> Any:
        if len(values) == 3 and type(values[2]) is AllgatherOptions and not options:
            output, source, opts = values
            if type(source) in _PLAIN and _is_direct(output, opts):
                return _returned(self._all_gather(output, None, source, opts.asyncOp), output, opts)
        return super()._allgather_base(*values, **options)

    @untraced
    def reduce_scatter_single(self, *values: Any, **options: Any) -> Any:
        if len(values) == 3 and type(values[2]) is ReduceScatterOptions and not options:
            output, source, opts = values
            if type(source) in _PLAIN and _is_direct(output, opts):
                work = self._reduce_scatter(output, _op(opts), source, opts.asyncOp)
                return _returned(work, output, opts)
        return super()._reduce_scatter_base(*values, **options)

    # The same, as torch before 2.13 names them
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single

    # These sizes and roots vary from call to call, so they skip only the dispatcher.

    @untraced
    def all_to_all_single(self, *values: Any, **options: Any) -> Any:
        if len(values) == 5 and type(values[4]) is AllToAllOptions and not options:
            output, source, output_rows, input_rows, opts = values
            rows = type(output_rows) is type(input_rows) is list
            if rows and type(source) in _PLAIN and _is_direct(output, opts):
                plan = self.sequencer.planned(self.planner.all_to_all_single, *values[:4])
                work = self.sequencer.submit(plan, [output], opts.asyncOp, None)
                return _returned(work, output, opts)
        return super().alltoall_base(*values, **options)

    @untraced
    def broadcast(self, *values: Any, **options: Any) -> Any:
        if len(values) == 2 and type(opts := values[1]) is BroadcastOptions and not options:
            tensors = values[0]
            if type(tensors) is list and len(tensors) == 1 and _is_direct(tensors[0], opts):
                plan = self.sequencer.planned(
                    self.planner.broadcast, tensors[:], opts.rootRank, opts.rootTensor
                )
                work = self.sequencer.submit(plan, tensors[:], opts.asyncOp, None)
                return _returned(work, tensors[0], opts)
        return super().broadcast(*values, **options)


def _is_direct(tensor: Any, opts: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and opts.timeout == _NO_TIMEOUT
        and not (dispatch_modes() or is_profiling() or compiler_tracks_works())
    )


def _returned(work: ShmWork | None, output: Tensor, opts: Any) -> ShmWork:
    work = work or ShmWork([output])
    return work.hold() if opts.asyncOp else work


def _name_of(op: Any) -> str:
    return str(getattr(op, "op", op).name)  # a ReduceOp wraps the enumeration's member


def _op(opts: Any) -> int:
    return int(opts.reduceOp.op)  # the same small number is always the same object
