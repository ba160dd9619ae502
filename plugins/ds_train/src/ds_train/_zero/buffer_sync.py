"""Giving every rank rank 0's buffers, matched by name.

Non-persistent ones, such as rotary frequencies and cached masks, follow each rank's own inputs.
They are shared only at the start.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_accel.distributed import broadcast, require_agreement
from ds_train import _names
from ds_train._process_group import extremes, fingerprint, on_every_rank


def persistent(model: nn.Module) -> dict[str, Tensor]:
    return dict(sorted(_names.buffers(model, persistent=True), key=lambda item: item[0]))


def describe(buffers: dict[str, Tensor]) -> list[str]:
    return [_describe(name, buffer) for name, buffer in buffers.items()]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def require_same(buffers: dict[str, Tensor], device: torch.device) -> None:
    lowest, highest = extremes([fingerprint(describe(buffers))], device)
    if lowest != highest:
        name_the_difference(buffers)


def name_the_difference(buffers: dict[str, Tensor]) -> None:
    try:
        require_agreement(describe(buffers))
    except ValueError as error:
        raise DsAccelError(
            f"{error}. Register a buffer that is each rank's own with persistent=False"
        ) from None


def synchronize(model: nn.Module, device: torch.device) -> None:
    buffers = persistent(model)
    require_same(buffers, device)
    for buffer in buffers.values():
        broadcast(buffer)


def start_alike(model: nn.Module) -> None:
    """The persistent buffers are known to match. The others are shared where they do."""
    own = {_describe(*item): item[1] for item in _names.buffers(model, persistent=False)}
    common = set.intersection(*on_every_rank(lambda: set(own)))
    for buffer in (*persistent(model).values(), *(own[key] for key in sorted(common))):
        broadcast(buffer)


def _describe(name: str, buffer: Tensor) -> str:
    return f"buffer {name} of shape {tuple(buffer.shape)} in {buffer.dtype}"
