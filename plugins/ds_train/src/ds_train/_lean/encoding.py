"""Writing the lean state, whose format docs/lean-adamw.md describes. The core reads it.

Each value is rounded down after some `noise` is added, given in 2^-23 of the gap between codes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_accel.optim import State
from ds_accel.tensors import local_shard

GROUP = 32
MOMENTS = {
    "exp_avg_code": State(torch.int8),
    "exp_avg_sq_code": State(torch.uint8),
    "scale": State(torch.int32, block=GROUP),
}
REMAINDER = {"remainder": State(torch.int8, optional=True)}

_PIECE = 2**20  # elements at a time, which bounds the temporaries
_TO_NEAREST = 2**22
_SMALLEST_SQUARE = 2.0**-125
_LOWEST_EXPONENT = 127 - 40  # of the first moment's gap, so that no product is subnormal


def pieces(count: int) -> Iterator[tuple[slice, slice]]:
    """Runs of elements, each with the run of its groups."""
    for start in range(0, count, _PIECE):
        yield slice(start, start + _PIECE), slice(start // GROUP, (start + _PIECE) // GROUP)


def grouped(values: Tensor) -> Tensor:
    return pad(values, (0, -len(values) % GROUP)).view(-1, GROUP)


def encode_moments(
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    noise: tuple[Tensor | int, Tensor | int] = (_TO_NEAREST, _TO_NEAREST),
) -> dict[str, Tensor]:
    """Of flat float32 moments. A tensor of noise has a value for each place in a group."""
    count, squares = len(exp_avg), grouped(exp_avg_sq).nan_to_num(math.inf, math.inf)
    is_kept = squares >= _SMALLEST_SQUARE
    bits = squares.where(is_kept, 0).view(torch.int32)
    highest = bits.amax(1, keepdim=True)
    lowest = bits.where(is_kept, highest).amin(1, keepdim=True)
    shift = torch.full_like(lowest, 16)
    for finer in range(16, 23):
        shift += ((highest + (2**finer - 1)) >> finer) - (lowest >> finer) > 254
    steps = (bits + (noise[1] >> (23 - shift))) >> shift
    exp_avg_sq_code = (steps - (lowest >> shift) + 1).where(is_kept, 0)

    inverse_unit = ((190 - (steps << shift >> 24)) << 23).view(torch.float32)
    ratios = (grouped(exp_avg) * inverse_unit).where(is_kept & (squares < math.inf), 0)
    largest = ratios.abs().amax(1, keepdim=True).view(torch.int32)
    # The sum carries into the exponent just where a code would pass 127.
    exponent = (((largest + 0x1FFFF) >> 23) - 6).clamp_(min=_LOWEST_EXPONENT)
    fixed = (ratios * ((270 - exponent) << 23).view(torch.float32)).int()  # 16 bits of fraction
    return {
        "exp_avg_code": ((fixed + (noise[0] >> 7)) >> 16).view(-1)[:count].to(torch.int8),
        "exp_avg_sq_code": exp_avg_sq_code.view(-1)[:count].to(torch.uint8),
        "scale": (lowest >> shift << shift | shift << 8 | exponent).view(-1),
    }


def split_weights(weights: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Flat float32 weights as bfloat16 ones and their remainders."""
    bits = grouped(weights.where(weights == weights, math.nan)).view(torch.int32)
    bits = (bits + (noise >> 15)).view(-1)[: len(weights)]
    nearest = (bits + 0x8000) & ~0xFFFF
    return nearest.view(torch.float32).bfloat16(), ((bits - nearest) >> 8).to(torch.int8)


def _remainder_of(master: Tensor) -> Tensor:
    """From the master alone, since the model's weights may be loaded after the optimizer."""
    rest = master.view(torch.int32) - master.bfloat16().float().view(torch.int32)
    return ((rest + 128) >> 8).clamp_(-128, 127)


def encode_state(param: Tensor, state: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    """One parameter's state with codes in place of any moments and master of Adam's."""
    has_remainder = param.dtype == torch.bfloat16
    dropped = ("exp_avg", "exp_avg_sq", "master", *["remainder"] * (not has_remainder))
    result = {key: value for key, value in state.items() if key not in dropped}
    if "exp_avg" not in state:
        return result
    keys = ["exp_avg", "exp_avg_sq", *["master"] * (has_remainder and "master" in state)]
    flat = {key: _flat(state.get(key), param, f"the saved {key} of {what}") for key in keys}
    count = len(flat["exp_avg"])
    for key, kind in (MOMENTS | REMAINDER if "master" in flat else MOMENTS).items():
        if kind.block:
            result[key] = flat["exp_avg"].new_empty(-(-count // GROUP), dtype=kind.dtype)
        else:
            order = torch.contiguous_format
            result[key] = torch.empty_like(state["exp_avg"], dtype=kind.dtype, memory_format=order)
    for elements, groups in pieces(count):
        exp_avg, exp_avg_sq, *master = (values[elements].float() for values in flat.values())
        codes = encode_moments(exp_avg, exp_avg_sq)
        if master:
            codes["remainder"] = _remainder_of(*master)
        for key, values in codes.items():
            local_shard(result[key]).view(-1)[groups if key == "scale" else elements] = values
    return result


def _flat(value: Any, param: Tensor, what: str) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.shape == param.shape):
        raise ValueError(f"{what} is not a tensor of floats with shape {tuple(param.shape)}")
    if getattr(value, "placements", None) != getattr(param, "placements", None):
        raise ValueError(f"{what} is not sharded as the parameter is")
    shard: Tensor = local_shard(value)
    return shard.detach().reshape(-1)
