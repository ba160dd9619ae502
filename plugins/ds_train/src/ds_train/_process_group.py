"""Starting the process group, and checking that its ranks were told the same."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ds_accel import distributed


def ensure_process_group() -> None:
    if not dist.is_initialized():
        distributed.init_process_group()
        atexit.register(_end_process_group)


def require_agreement(facts: Sequence[str], group: dist.ProcessGroup | None = None) -> None:
    """Raise on every rank unless all state the same facts."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, [*facts, "nothing more"], group)
    for rank, theirs in enumerate(everyone):
        for first, other in zip(everyone[0], theirs, strict=False):
            if first != other:
                raise ValueError(f"ranks disagree: rank 0 has {first}, but rank {rank} has {other}")


def _end_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
