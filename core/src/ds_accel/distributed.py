"""Collectives on the selected accelerator."""

from __future__ import annotations

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, ReduceOp

from ds_accel._internals import default_group
from ds_accel._selection import get_accelerator

__all__ = ["ReduceOp", "ensure_process_group", "inference_all_reduce", "init_process_group"]


def init_process_group(backend: str | None = None, **options: Any) -> None:
    """`torch.distributed.init_process_group` with the accelerator's backend and this rank's device.

    Outside a launcher, and given no rendezvous, it makes a group of one.
    """
    accelerator = get_accelerator()
    if accelerator.device_type != "cpu" and "LOCAL_RANK" in os.environ:
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    launched = any(name in os.environ for name in ("RANK", "WORLD_SIZE"))
    if not launched and not options.keys() & {"store", "init_method", "rank", "world_size"}:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group(backend or accelerator.communication_backend_name(), **options)


def ensure_process_group() -> None:
    """Start the default group unless the program has, and in that case end it at exit."""
    if not dist.is_initialized():
        init_process_group()
        atexit.register(_end_process_group)


def _end_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def inference_all_reduce(
    tensor: torch.Tensor, op: Any = ReduceOp.SUM, group: ProcessGroup | None = None
) -> None:
    """All-reduce in place with the least latency. It is not differentiable.

    On the CPU, 16-bit values accumulate in float32 and are rounded once. A process group that has
    a method of this name serves the call itself.
    """
    eager = not is_dynamo_compiling()  # torch.compile cannot trace what this guards
    if eager:
        chosen = default_group() if group is None else group
        if (shortcut := getattr(chosen, "inference_all_reduce", None)) is not None:
            shortcut(tensor, op)
            return
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    with torch.no_grad():
        widen = tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float16)
        staged = (tensor.float() if widen else tensor).contiguous()
        divide = eager and tensor.is_cpu and tensor.is_floating_point() and op == ReduceOp.AVG
        dist.all_reduce(staged, ReduceOp.SUM if divide else op, group)
        if divide:
            staged.div_(dist.get_world_size(group))
        if staged is not tensor:
            tensor.copy_(staged)
    if eager:
        torch.autograd.graph.increment_version(tensor)
