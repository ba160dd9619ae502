"""DeepSpeed's collectives on the host, through the plugin's process group."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel import distributed, get_accelerator
from ds_deepspeed import _internals

REPLACED = ["inference_all_reduce", "monitored_barrier", "new_group"]

_stock: dict[str, Any] = {}
# For a default group that the program made on gloo, the same ranks on the plugin's backend
_twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class ShmModule:
    """What ShareMemCommBuilder loads."""

    def initialize(self, size: int, rank: int) -> None:
        _define_op()
        if (backend := _better_backend()) and dist.group.WORLD not in _twins:
            _twins[dist.group.WORLD] = dist.new_group(backend=backend)

    def vector_kernel_level(self) -> int:
        return 2  # admits bf16 and fp16


class HostRouting:
    """Methods that take the place of TorchBackend's."""

    def inference_all_reduce(self: Any, tensor: Tensor, op: Any, group: Any = None) -> Any:
        # DeepSpeed's drops the reduce op on the way to its torch op, so MAX would give the sum.
        op = self._reduce_op(op)
        if not torch.compiler.is_compiling():
            _all_reduce(tensor, op, group)
        elif op == dist.ReduceOp.SUM:
            _stock["inference_all_reduce"](self, tensor, op, group)
        else:
            dist.all_reduce(tensor, op, group)
        return tensor

    def monitored_barrier(
        self: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        group = dist.group.WORLD if group is None else group
        if dist.get_rank(group) < 0 or dist.get_backend(group) == "gloo":
            _stock["monitored_barrier"](self, group, timeout, wait_all_ranks)
            return
        _internals.gloo_barrier(group, timeout, wait_all_ranks)

    def new_group(self: Any, ranks: Any) -> Any:
        backend = _better_backend()
        return (
            dist.new_group(ranks, backend=backend) if backend else _stock["new_group"](self, ranks)
        )


def reroute(torch_backend: Any) -> None:
    for name in REPLACED:
        _stock[name] = getattr(torch_backend, name)
        setattr(torch_backend, name, getattr(HostRouting, name))


def _better_backend() -> str | None:
    """The plugin's backend, if the program has made its default group on gloo instead."""
    backend = get_accelerator().communication_backend_name()
    on_gloo = dist.get_backend_config() == "cpu:gloo" or "cpu:gloo," in dist.get_backend_config()
    return backend if on_gloo and backend != "gloo" else None


def _all_reduce(tensor: Tensor, op: Any, group: Any) -> None:
    if _twins and group in (None, dist.group.WORLD):
        group = _twins.get(dist.group.WORLD)
    distributed.inference_all_reduce(tensor, op, group)


@functools.cache
def _define_op() -> torch.library.Library:
    """`deepspeed::inference_all_reduce_`, over an op that returns nothing and so can be traced."""
    library = torch.library.Library("deepspeed", "FRAGMENT")
    library.define("_sum_ranks_(Tensor(a!) self) -> ()")
    library.impl("_sum_ranks_", lambda t: _all_reduce(t, dist.ReduceOp.SUM, None), "CPU")
    library.impl("_sum_ranks_", lambda t: None, "Meta")

    def inference_all_reduce_(tensor: Tensor) -> Tensor:
        torch.ops.deepspeed._sum_ranks_(tensor)
        return tensor

    library.define("inference_all_reduce_(Tensor(a!) self) -> Tensor(a!)")
    library.impl("inference_all_reduce_", inference_all_reduce_, "CompositeImplicitAutograd")
    return library
