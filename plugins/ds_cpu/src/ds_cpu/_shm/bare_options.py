"""Forms of call that our group takes and torch's lacks: a bare op or root in place of options."""

# torch's stubs list each overload, and our methods take them all.
# mypy: disable-error-code="override"

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed import (
    AllreduceCoalescedOptions,
    BroadcastOptions,
    ProcessGroup,
    ReduceOp,
    ReduceScatterOptions,
)

from ds_cpu._internals import untraced

_OPS = (ReduceOp, ReduceOp.RedOpType)


class BareOptions(ProcessGroup):
    def allreduce(self, *values: Any, **options: Any) -> Any:
        if type(options.get("opts")) in _OPS:
            options["op"] = options.pop("opts")
        return super().allreduce(*values, **options)

    def broadcast(self, *values: Any, **options: Any) -> Any:
        root = options.get("opts", values[1] if len(values) > 1 else 0)
        if values and len(values) <= 2 and options.keys() <= {"opts"} and isinstance(root, int):
            opts = BroadcastOptions()
            opts.rootRank = root
            values, options = (
                ([values[0]] if isinstance(values[0], Tensor) else values[0], opts),
                {},
            )
        return super().broadcast(*values, **options)

    @untraced
    def allreduce_coalesced(self, *values: Any, **options: Any) -> Any:
        return _wrapping(super().allreduce_coalesced, AllreduceCoalescedOptions, values, options)

    @untraced
    def reduce_scatter(self, *values: Any, **options: Any) -> Any:
        if values and isinstance(values[0], Tensor):  # for one tensor, torch takes an op itself
            return super().reduce_scatter(*values, **options)
        return _wrapping(super().reduce_scatter, ReduceScatterOptions, values, options)

    @untraced
    def reduce_scatter_tensor_coalesced(self, *values: Any, **options: Any) -> Any:
        method = super().reduce_scatter_tensor_coalesced
        return _wrapping(method, ReduceScatterOptions, values, options)

    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced  # its name from torch 2.13

    def _reduce_scatter_base(self, *values: Any, **options: Any) -> Any:
        return _wrapping(super()._reduce_scatter_base, ReduceScatterOptions, values, options)


def _wrapping(
    method: Any, kind: type[Any], values: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Calls the method with options of this kind in place of a bare op."""
    if type(options.get("opts")) in _OPS:
        values = (*values, options.pop("opts"))
    if values and type(values[-1]) in _OPS:
        options["opts"] = kind()
        options["opts"].reduceOp, values = values[-1], values[:-1]
    return method(*values, **options)
