"""`LeanAdamW`'s state in checkpoints: reading it at any sharding, and to or from Adam's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import pad

from ds_accel.optim import decode_lean_state
from ds_accel.tensors import local_shard
from ds_train._checkpoint.folder import CheckpointError
from ds_train._lean.encoding import GROUP, MOMENTS

CODES, SCALE = "exp_avg_code", "scale"
_SCALES = MOMENTS[SCALE]


def check_readable(like: Tensor, saved: Mapping[str, Any], name: str) -> None:
    """`like` is sharded as the state will be, and `saved` has the checkpoint's entries."""
    pieces = saved[SCALE].size[:-1]
    if saved[SCALE].size == _SCALES.saved_shape(like):
        return
    rows = -(-len(like) // (pieces[0] if pieces else 1))
    were_rows = all(c.offsets[0] % rows == 0 or 0 in c.sizes for c in saved[CODES].chunks)
    splits = [p for p in getattr(like, "placements", ()) if not p.is_replicate()]
    if not were_rows or any(count > 1 for count in pieces[1:]) or splits not in ([], [Shard(0)]):
        raise CheckpointError(
            f"the 8-bit state of {name} can be resharded only if it is split by rows; load it "
            "with the sharding that it was saved with"
        )


def empty_scales(codes: Tensor, entry: Any) -> Tensor:
    """This rank's own if the shards are as they were saved, and otherwise those of all ranks."""
    where: Any = {"dtype": _SCALES.dtype, "device": codes.device}
    if entry.size != _SCALES.saved_shape(codes):
        return torch.empty(entry.size, **where)
    return _SCALES.for_saving(torch.empty(_SCALES.shape_for(local_shard(codes)), **where), codes)


def for_this_rank(state: dict[str, Any], weight: Tensor | None) -> Mapping[str, Any]:
    """Given the saved `weight` the result is Adam's state. Else it may still have its codes."""
    codes, scales = state[CODES], state.pop(SCALE)
    if scales.shape == _SCALES.saved_shape(codes):
        state[SCALE] = _SCALES.from_saved(scales, codes).to(codes.device)
        return state if weight is None else decode_lean_state(weight, state)
    moments = _decode_other_groups(state, scales.view(-1, scales.shape[-1]))
    if weight is None:
        return {key: value for key, value in state.items() if key not in MOMENTS} | moments
    # The master does not depend on the groups, so any scales will do for it.
    state[SCALE] = scales.new_zeros(_SCALES.shape_for(local_shard(codes)))
    return {**decode_lean_state(weight, state), **moments}


def _decode_other_groups(state: Mapping[str, Any], scales: Tensor) -> dict[str, Tensor]:
    """Groups start anew with each saved shard, which has a row of `scales`."""
    codes = state[CODES]
    row, count = codes.shape[1:].numel(), local_shard(codes).numel()
    saved_size, first = -(-len(codes) // len(scales)) * row, _first_row(codes) * row
    moments = {k: torch.empty_like(codes, dtype=torch.float32) for k in ("exp_avg", "exp_avg_sq")}
    done = 0
    while done < count:
        shard, offset = divmod(first + done, saved_size)
        run, lead = slice(done, min(count, done + saved_size - offset)), offset % GROUP
        part = {
            key: pad(local_shard(state[key]).reshape(-1)[run], (lead, 0))
            for key in MOMENTS.keys() - {SCALE}
        }
        part[SCALE] = scales[shard, offset // GROUP :][: -(-len(part[CODES]) // GROUP)]
        decoded = decode_lean_state(part[CODES], part)
        for key, whole in moments.items():
            local_shard(whole).view(-1)[run] = decoded[key][lead:]
        done = run.stop
    return moments


def _first_row(tensor: Tensor) -> int:
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if placement.is_shard():
                mesh = tensor.device_mesh
                return -(-len(tensor) // mesh.size(axis)) * mesh.get_local_rank(axis)
    return 0
