"""The latency path, for the calls that a model repeats at every step.

At 4 KiB the exchange takes about a microsecond, torch's dispatcher ten, and each question put to
a tensor a tenth of one. So a call's layout is examined once, and afterwards recognised at a glance.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ds_accel.tensors import layout_guard
from ds_cpu._internals import increment_version, is_profiling, untraced
from ds_cpu._shm import staging
from ds_cpu._shm.calls import NAMES, Exchange, Plan, Terms
from ds_cpu._shm.dispatch import profiled
from ds_cpu._shm.mailbox import MISMATCH, PATIENCE, SOURCE, TARGET, WAITING, Call, Started
from ds_cpu._shm.sequencer import Sequencer
from ds_cpu._shm.work import ShmWork

Planning = Callable[[Tensor, Any, Any], Plan]
"""Takes the target, the op and the source, and makes all the checks."""

_copy_of = Call.from_buffer_copy
_SIZES = 256
_LAYOUTS_PER_SIZE = 4
_HIGH_ADDRESS = 2**40  # a freed tensor's address is its offset, so it is tiny


def shortcut(
    sequencer: Sequencer, kind: int, planning: Planning, tells_autograd: bool = False
) -> Callable[..., ShmWork | None]:
    """A function that runs one kind of collective. It may return None for one that has ended."""
    start, backlog = sequencer.mailbox.start, sequencer.backlog
    known: dict[int, list[tuple[Callable[..., bool], Any, bytes, Terms]]] = {}

    @untraced
    def run(
        target: Tensor, op: Any, source: Tensor | None = None, asynchronous: bool = False
    ) -> ShmWork | None:
        """With no source, it works in place. `op` is recognised by identity."""
        for fits, same_op, blank, terms in known.get(target.numel(), ()):
            if op is same_op and (fits(target) if source is None else fits(target, source)):
                call = _copy_of(blank)
                call[TARGET] = address = target.data_ptr()
                if source is not None:
                    call[SOURCE] = source.data_ptr()
                    address = min(address, call[SOURCE])
                if (
                    backlog
                    or is_profiling()
                    or (address < _HIGH_ADDRESS and _freed(target, source))
                ):
                    return in_full(target, op, source, asynchronous, learn=False)
                if tells_autograd:
                    increment_version((target,))
                if asynchronous:
                    call[PATIENCE] = 0
                try:
                    if not (status := start(call)):
                        return None
                    if status in (WAITING, MISMATCH):
                        started = _started(call, terms, target, source)
                        targets = started.exchange.targets
                        return sequencer.see_through(started, targets, targets, asynchronous, None)
                except BaseException as error:
                    started = _started(call, terms, target, source)
                    sequencer.recover(error, started, started.exchange.targets)
                    raise
                return in_full(target, op, source, asynchronous, learn=False)
        return in_full(target, op, source, asynchronous, learn=True)

    def in_full(
        target: Tensor, op: Any, source: Tensor | None, asynchronous: bool, learn: bool
    ) -> ShmWork:
        plan = sequencer.planned(planning, target, op, source)
        tensors = (target,) if source is None else (target, source)
        is_simple = isinstance(plan, list) and not sequencer.hosts
        if learn and is_simple and all(map(staging.is_plain, tensors)):
            if len(known) >= _SIZES:
                known.clear()
            ((terms, *_),) = plan
            blank = sequencer.mailbox.blank_call(terms)
            blank[PATIENCE] = sequencer.patience_ns()
            entry = (layout_guard(tensors), op, bytes(blank), terms)
            known[target.numel()] = [entry, *known.get(target.numel(), [])][:_LAYOUTS_PER_SIZE]
        if tells_autograd:
            increment_version((target,))
        with profiled(NAMES[kind], [target]):
            return sequencer.submit(plan, [target], asynchronous, None)

    return run


def _started(call: Any, terms: Terms, target: Tensor, source: Tensor | None) -> Started:
    return Started(call, Exchange(terms, [target if source is None else source], [target]))


def _freed(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and not tensor.untyped_storage().nbytes() for tensor in tensors)
