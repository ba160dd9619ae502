"""The `acme` backend of torch.distributed: gloo, on the same memory."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_map_only

from torch_acme.memory import to_host


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        raise RuntimeError("Acme's collectives take no host tensors")
    return to_host(tensor)


def _through_gloo(name: str) -> Callable[..., dist.Work]:
    def run(self: "AcmeGroup", *arguments: Any, **options: Any) -> dist.Work:
        arguments = (*arguments, *options.values())
        if any(getattr(each, "reduceOp", None) == dist.ReduceOp.AVG for each in arguments):
            raise RuntimeError("Acme's collectives have no ReduceOp.AVG")
        getattr(self.gloo, name)(*tree_map_only(torch.Tensor, _on_host, arguments)).wait()
        (done := torch.futures.Future()).set_result(arguments[0] if name != "barrier" else [])
        return _create_work_from_future(done)

    return run


class AcmeGroup(dist.ProcessGroup):
    _device_types = property(lambda self: [torch.device("acme")])  # where torch puts pickles

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self) -> str:  # noqa: N802
        return "acme"

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._world.pg_names[self]

    allreduce, broadcast, barrier = map(_through_gloo, ("allreduce", "broadcast", "barrier"))
    allgather, gather, scatter = map(_through_gloo, ("allgather", "gather", "scatter"))
    alltoall_base = all_to_all_single = _through_gloo("alltoall_base")
    _allgather_base = all_gather_single = _through_gloo("_allgather_base")
    _reduce_scatter_base = reduce_scatter_single = _through_gloo("_reduce_scatter_base")


def register() -> None:
    dist.Backend.register_backend("acme", AcmeGroup, devices=["acme"])
    dist.Backend.default_device_backend_map["acme"] = "acme"
