"""Collectives on the selected accelerator."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, ReduceOp

from ds_accel._internals import default_group
from ds_accel._selection import accelerator_of, get_accelerator

__all__ = [
    "ReduceOp",
    "broadcast",
    "ensure_process_group",
    "extremes",
    "inference_all_reduce",
    "init_process_group",
    "require_agreement",
]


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
        is_mean = eager and tensor.is_floating_point() and op == ReduceOp.AVG
        divide = is_mean and (tensor.is_cpu or not _averages(tensor.device))
        if divide and staged.dtype == torch.float16:  # its sum could overflow
            staged = staged.float()
        dist.all_reduce(staged, ReduceOp.SUM if divide else op, group)
        if divide:
            staged.div_(dist.get_world_size(group))
        if staged is not tensor:
            tensor.copy_(staged)
    if eager:
        torch.autograd.graph.increment_version(tensor)


def _averages(device: torch.device) -> bool:
    accelerator = accelerator_of(device.type)
    return accelerator is None or accelerator.supports_reduce_avg()


def broadcast(tensor: torch.Tensor, source: int = 0, group: ProcessGroup | None = None) -> None:
    """Take the values of the group's rank `source`, in any dtype and layout.

    The tensor gets no new version, since a backward pass may be pending.
    """
    mode: Any = torch.inference_mode if tensor.is_inference() else torch.no_grad
    with mode():
        data = tensor.data
        contiguous = data.contiguous()
        dist.broadcast(contiguous.view(-1).view(torch.uint8), group=group, group_src=source)
        if contiguous is not data:
            data.copy_(contiguous)


def require_agreement(facts: Sequence[str], group: ProcessGroup | None = None) -> None:
    """Raise ValueError on every rank, naming the first difference, unless all state these facts."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, [*facts, "nothing more"], group)
    for rank, theirs in enumerate(everyone):
        for first, other in zip(everyone[0], theirs, strict=False):
            if first != other:
                raise ValueError(f"ranks disagree: rank 0 has {first}, but rank {rank} has {other}")


def extremes(
    numbers: torch.Tensor, group: ProcessGroup | None = None
) -> tuple[list[int], list[int]]:
    """The lowest and the highest of each signed integer over the ranks. It waits for the device.

    This is the cheap way to learn, in a loop, whether the ranks agree.
    """
    both = torch.stack([numbers, -numbers])
    inference_all_reduce(both, ReduceOp.MAX, group)
    highest, negated = both.tolist()
    return [-number for number in negated], highest
