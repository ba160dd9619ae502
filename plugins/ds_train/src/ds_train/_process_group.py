"""Keeping the ranks of a process group in agreement, about facts and about failures."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ds_accel import DsAccelError, distributed

_Result = TypeVar("_Result")


def position() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def fingerprint(facts: object) -> int:
    return zlib.crc32(repr(facts).encode()) >> 1


def extremes(numbers: Sequence[int], device: torch.device) -> tuple[list[int], list[int]]:
    return distributed.extremes(torch.tensor(numbers, dtype=torch.int32, device=device))


def on_every_rank(
    work: Callable[[], _Result], failure: type[Exception] = DsAccelError
) -> list[_Result]:
    """Each rank's result. An error on one raises `failure` on all, so that none is left waiting."""
    cause, result, message = None, None, None
    try:
        result = work()
    except Exception as error:
        explains_itself = isinstance(error, failure | DsAccelError | OSError)
        cause, message = error, str(error) if explains_itself else repr(error)
    outcomes: list[Any] = [(result, message)] * position()[1]
    if len(outcomes) > 1:
        try:
            dist.all_gather_object(outcomes, (result, message))
        except RuntimeError as error:
            error.add_note(
                "Every rank must call ds_train's prepare, export and checkpoint functions."
            )
            raise
    for _, message in outcomes:
        if message is not None:
            raise failure(message) from cause
    return [result for result, _ in outcomes]


def on_rank_0(work: Callable[[], _Result], failure: type[Exception] = DsAccelError) -> _Result:
    results: list[Any] = on_every_rank(lambda: work() if position()[0] == 0 else None, failure)
    result: _Result = results[0]
    return result


def local(work: Callable[[], _Result], failure: type[Exception] = DsAccelError) -> _Result:
    """This rank's own result, which is not sent to the others, once all have succeeded."""
    results: list[_Result] = []
    on_every_rank(lambda: results.append(work()), failure)
    return results[0]
