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
        values = _wrapped(values, options, AllreduceCoalescedOptions)
        return super().allreduce_coalesced(*values, **options)

    @untraced
    def reduce_scatter(self, *values: Any, **options: Any) -> Any:
        if values and isinstance(values[0], list):  # for one tensor, torch takes an op itself
            values = _wrapped(values, options, ReduceScatterOptions)
        return super().reduce_scatter(*values, **options)

    @untraced
    def reduce_scatter_tensor_coalesced(self, *values: Any, **options: Any) -> Any:
        values = _wrapped(values, options, ReduceScatterOptions)
        return super().reduce_scatter_tensor_coalesced(*values, **options)

    def _reduce_scatter_base(self, *values: Any, **options: Any) -> Any:
        values = _wrapped(values, options, ReduceScatterOptions)
        return super()._reduce_scatter_base(*values, **options)


def _wrapped(values: tuple[Any, ...], options: dict[str, Any], kind: type[Any]) -> tuple[Any, ...]:
    """The values, ending in options of this kind for a bare op. That may come out of `options`."""
    if type(options.get("opts")) in _OPS:
        values = (*values, options.pop("opts"))
    if not values or type(values[-1]) not in _OPS:
        return values
    opts = kind()
    opts.reduceOp = values[-1]
    return (*values[:-1], opts)
