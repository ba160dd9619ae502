"""Running a part of a save or a load on the ranks, so that a failure reaches them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ds_train._checkpoint_folder import CheckpointError

_Result = TypeVar("_Result")


def position() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def on_every_rank(work: Callable[[], _Result]) -> list[_Result]:
    """Each rank's result. A failure on one is raised on all, so that none is left waiting."""
    outcome: Any
    try:
        outcome = work()
    except (CheckpointError, OSError) as error:
        outcome = CheckpointError(str(error))
    outcomes = [outcome] * position()[1]
    if len(outcomes) > 1:
        dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


def on_rank_0(work: Callable[[], _Result]) -> _Result:
    results: list[Any] = on_every_rank(lambda: work() if position()[0] == 0 else None)
    result: _Result = results[0]
    return result
