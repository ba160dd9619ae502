"""Checking that the ranks of a process group were told the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist


def require_agreement(facts: Sequence[str], group: dist.ProcessGroup | None = None) -> None:
    """Raise on every rank unless all state the same facts."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, [*facts, "nothing more"], group)
    for rank, theirs in enumerate(everyone):
        for first, other in zip(everyone[0], theirs, strict=False):
            if first != other:
                raise ValueError(f"ranks disagree: rank 0 has {first}, but rank {rank} has {other}")
