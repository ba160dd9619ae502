"""Inputs that every rank can regenerate, so that each can work out the right answer alone."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX]


def without_gloo(function):
    """On one host, no result may be that of the gloo beneath the group, which counts its calls."""

    @functools.wraps(function)
    def checked(*arguments):
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        result = function(*arguments)
        if len(getattr(group, "hosts", ())) == 1:
            assert group._get_sequence_number_for_group() == before, "gloo was used"
        return result

    return checked


def inputs(size, count, dtype, seed=0):
    """One row for each rank. Their sums are exact in fp32, but not in 16 bits."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-2000, 2000, (size, count), generator=generator).to(dtype)


def reduced(rows, op):
    exact = rows.double()
    results = {"SUM": exact.sum, "AVG": exact.mean, "MIN": exact.amin, "MAX": exact.amax}
    result = results[op.name](0)
    return (result.float() if rows.element_size() == 2 else result).to(rows.dtype)
