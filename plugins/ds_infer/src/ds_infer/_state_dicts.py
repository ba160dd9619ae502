"""Hooks that mark a rank's state dict, and refuse any other before it is loaded."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

from ds_accel import DsAccelError
from ds_infer._share import Share

_State = dict[str, Any]
_RANK = "tensor_parallel_rank"


def guard(model: Any, share: Share) -> None:
    place = share.rank, share.size
    for module in model.modules():
        module.register_state_dict_post_hook(partial(_note_rank, place))
        module.register_load_state_dict_pre_hook(partial(_check_shard, place))


def _note_rank(
    place: tuple[int, int], module: Any, state: _State, prefix: str, metadata: Any
) -> None:
    """In a tensor, since most ways of storing a state dict drop its metadata."""
    if _has_weights(module):
        state[prefix + _RANK] = torch.tensor(place)


def _has_weights(module: nn.Module) -> bool:
    return any(param.ndim > 1 for param in module.parameters(recurse=False))


def _check_shard(
    place: tuple[int, int], module: nn.Module, state: _State, prefix: str, metadata: Any, *_: Any
) -> None:
    marks = [key for key in state if key.startswith(prefix) and key.endswith(_RANK)]
    origins = {tuple(map(int, state.pop(key).tolist())) for key in marks}
    for origin in {*origins, metadata.get("ds_infer_rank", place)} - {place}:  # as 0.2.0 noted it
        raise DsAccelError(
            f"the state dict is the part of rank {origin[0]} of {origin[1]}, "
            f"and this is rank {place[0]} of {place[1]}"
        )
    for name, param in module.named_parameters(prefix[:-1]):
        if name in state and state[name].shape != param.shape:
            raise DsAccelError(
                f"this rank holds only a part of {name}; load whole weights before accelerate()"
            )
