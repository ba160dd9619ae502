"""Reading the state of `ds_train.LeanAdamW`, so that Adam can take over from it.

docs/lean-adamw.md describes the format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_accel.optim._rule import MASTER, State
from ds_accel.optim._state import check_saved
from ds_accel.tensors import local_shard

_GROUP = 32
_PIECE = 2**20  # elements at a time, which bounds the temporaries
_ROUNDS_TO_INFINITY = 0x7F7F8000
_LAYOUT = {
    "exp_avg_code": State(torch.int8),
    "exp_avg_sq_code": State(torch.uint8),
    "scale": State(torch.int32, block=_GROUP),
    "remainder": State(torch.int8, optional=True),
}


def decode_lean_state(
    param: Tensor, state: Mapping[str, Any], what: str = "a parameter"
) -> Mapping[str, Any]:
    """One parameter's state with float32 moments and master in place of any 8-bit codes.

    Nothing is lost. State that has no codes is returned as it is.
    """
    if "exp_avg_code" not in state:
        return state
    for key, kind in _LAYOUT.items():
        if key in state or not kind.optional:
            check_saved(state.get(key), kind, param, f"the saved {key} of {what}")
    has_master = "remainder" in state and param.dtype == torch.bfloat16
    codes = {key: local_shard(state[key]).reshape(-1) for key in _LAYOUT if key in state}
    result = {key: value for key, value in state.items() if key not in _LAYOUT}
    for key in ("exp_avg", "exp_avg_sq", *[MASTER] * has_master):
        result[key] = torch.empty_like(
            state["exp_avg_code"], dtype=torch.float32, memory_format=torch.contiguous_format
        )
    weights = local_shard(param).detach().reshape(-1)
    for start in range(0, len(weights), _PIECE):
        at = slice(start, start + _PIECE)
        scale = codes["scale"][start // _GROUP : at.stop // _GROUP]
        decoded = _moments(codes["exp_avg_code"][at], codes["exp_avg_sq_code"][at], scale)
        if has_master:
            decoded[MASTER] = _master(weights[at], codes["remainder"][at])
        for key, values in decoded.items():
            local_shard(result[key]).view(-1)[at] = values
    return result


def _moments(exp_avg_code: Tensor, exp_avg_sq_code: Tensor, scale: Tensor) -> dict[str, Tensor]:
    def grouped(codes: Tensor) -> Tensor:
        return pad(codes.int(), (0, -len(codes) % _GROUP)).view(-1, _GROUP)

    words, code = scale.to(exp_avg_code.device)[:, None], grouped(exp_avg_sq_code)
    bits = ((words & ~0xFFFF) + ((code - 1) << (words >> 8 & 0xFF))).where(code != 0, 0)
    unit = (((bits >> 24) + 64) << 23).view(torch.float32)
    exp_avg = grouped(exp_avg_code) * ((words & 0xFF) << 23).view(torch.float32) * unit
    moments = {"exp_avg": exp_avg, "exp_avg_sq": bits.view(torch.float32)}
    return {key: values.view(-1)[: len(exp_avg_code)] for key, values in moments.items()}


def _master(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = weight.to(remainder.device, torch.float32).view(torch.int32)
    # The lowest remainder is a tie, which must still round to this weight.
    joined = bits + (remainder.int() << 8) + (remainder == -128)
    # A zero or an infinity that the user has written takes no remainder.
    return joined.where(joined & 0x7FFFFFFF < _ROUNDS_TO_INFINITY, bits).view(torch.float32)
