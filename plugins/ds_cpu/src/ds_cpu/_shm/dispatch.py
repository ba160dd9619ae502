"""Serving torch's collective operators, `c10d::*`, for our groups.

A backend cannot be written in Python, but every method of a ProcessGroup ends in one of these
operators. Taking the call here leaves overloads, dispatch modes, tensor subclasses, the profiler
and torch.compile to torch, just as for a backend. Other groups go on to torch's own kernels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from ds_cpu import _internals
from ds_cpu._internals import untraced
from ds_cpu._shm.calls import Plan
from ds_cpu._shm.plans import Planner

OP_NAMES = {member.value: name for name, member in ReduceOp.RedOpType.__members__.items()}

_SELECT, _META = torch.DispatchKey.BackendSelect, torch.DispatchKey.Meta
# torch would hand a kernel a copy of a negated or conjugated view, and so lose what it writes.
_VIEW_KEYS = ("Negative", "Conjugate")

_Planning = Callable[[Planner, Any], Plan]


def _lists(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[tensor] for tensor in tensors]


def _op(call: Any) -> str:
    return OP_NAMES[call.reduce_op.op()]


# For each operator: its name in a profile, and its plan. `call` has the arguments by name.
_OPERATORS: dict[str, tuple[str, _Planning]] = {
    "barrier": ("barrier", lambda p, call: p.barrier()),
    "allreduce_": ("all_reduce", lambda p, call: p.all_reduce(call.tensors, _op(call))),
    "allreduce_coalesced_": (
        "all_reduce",
        lambda p, call: p.all_reduce_coalesced(call.tensors, _op(call)),
    ),
    "reduce_": ("reduce", lambda p, call: p.reduce(call.tensors, _op(call), call.root_rank)),
    "reduce_scatter_": (
        "reduce_scatter",
        lambda p, call: p.reduce_scatter(call.output_tensors, call.input_tensors, _op(call)),
    ),
    _internals.REDUCE_SCATTER_OPERATOR: (
        "reduce_scatter",
        lambda p, call: p.reduce_scatter([call.output_tensor], [[call.input_tensor]], _op(call)),
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda p, call: p.reduce_scatter(call.outputs, _lists(call.inputs), _op(call)),
    ),
    "allgather_": (
        "all_gather",
        lambda p, call: p.all_gather_lists(call.output_tensors, call.input_tensors),
    ),
    _internals.ALL_GATHER_OPERATOR: (
        "all_gather",
        lambda p, call: p.all_gather([[call.output_tensor]], [call.input_tensor]),
    ),
    "allgather_coalesced_": (
        "all_gather",
        lambda p, call: p.all_gather_by_rank(call.output_lists, call.input_list),
    ),
    "allgather_into_tensor_coalesced_": (
        "all_gather",
        lambda p, call: p.all_gather(_lists(call.outputs), call.inputs),
    ),
    "broadcast_": (
        "broadcast",
        lambda p, call: p.broadcast(call.tensors, call.root_rank, call.root_tensor),
    ),
    "gather_": (
        "gather",
        lambda p, call: p.gather(call.output_tensors, call.input_tensors, call.root_rank),
    ),
    "scatter_": (
        "scatter",
        lambda p, call: p.scatter(call.output_tensors, call.input_tensors, call.root_rank),
    ),
    "alltoall_": (
        "all_to_all",
        lambda p, call: p.all_to_all(call.output_tensors, call.input_tensors),
    ),
    "alltoall_base_": (
        "all_to_all",
        lambda p, call: p.all_to_all_single(
            call.output, call.input, call.output_split_sizes, call.input_split_sizes
        ),
    ),
}


@functools.cache
def install(group_type: type) -> torch.library.Library:
    """Take over the operators for groups of this type, for the rest of the process."""
    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        # This key lies just above every device's kernel. Replacing the CPU's kernel would not do:
        # Python can call a replaced one only while holding the GIL, and gloo then deadlocks.
        onward: Callable[..., Any]
        onward = functools.partial(_redispatch, getattr(torch.ops.c10d, name).default)
        library.impl(name, _kernel(name, group_type, onward), _SELECT.name, with_keyset=True)
        for key in _VIEW_KEYS:
            onward = torch.library.get_kernel(f"c10d::{name}", key).call_boxed
            library.impl(name, _kernel(name, group_type, onward), key, with_keyset=True)
    return library


def profiled(label: str, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    if not _internals.is_profiling():
        return contextlib.nullcontext()
    return _internals.record(f"ds_shm:{label}", tensors)


def _kernel(name: str, group_type: Any, onward: Callable[..., Any]) -> Callable[..., Any]:
    label, planning = _OPERATORS[name]
    schema = _internals.schema_of(getattr(torch.ops.c10d, name).default)
    names = [argument.name for argument in schema.arguments]
    group_at, returns_outputs = names.index("process_group"), len(schema.returns) == 2
    # As on gloo. DDP and FSDP rely on the others leaving the version counters alone.
    tells_autograd = "gather" in label or label == "reduce_scatter" or name == "alltoall_"
    unbox: Any = ProcessGroup.unbox

    @untraced
    def kernel(keys: Any, *values: Any) -> Any:
        group: Any = unbox(values[group_at])
        if not isinstance(group, group_type) or keys.has(_META):
            return onward(keys, *values)
        # torch leaves out the arguments at the end that have their default values.
        call = SimpleNamespace(async_op=True, timeout=-1)
        vars(call).update(zip(names, values, strict=False))
        outputs = [] if name == "barrier" else _flattened(values[0])
        seconds = call.timeout / 1000 if call.timeout > 0 else None
        with profiled(label, outputs):
            plan = group.sequencer.planned(planning, group.planner, call)
            if tells_autograd:
                torch.autograd.graph.increment_version(outputs)
            work = group.sequencer.submit(plan, outputs, call.async_op, seconds)
        boxed = work.boxed()
        work.hold()
        return (values[0], boxed) if returns_outputs else boxed

    return kernel


def _redispatch(operator: Any, keys: Any, *values: Any) -> Any:
    return operator.redispatch(keys.remove(_SELECT), *values)


def _flattened(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Tensor):
        return [outputs]
    return [tensor for each in outputs for tensor in _flattened(each)]
