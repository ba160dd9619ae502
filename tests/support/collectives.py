"""Inputs that every rank can regenerate, so that each can work out the right answer alone."""

import torch
from torch.distributed import ReduceOp

OPS = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX]


def inputs(size, count, dtype, seed=0):
    """One row for each rank. Their sums are exact in fp32, but not in 16 bits."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-2000, 2000, (size, count), generator=generator).to(dtype)


def reduced(rows, op):
    exact = rows.double()
    results = {"SUM": exact.sum, "AVG": exact.mean, "MIN": exact.amin, "MAX": exact.amax}
    result = results[op.name](0)
    return (result.float() if rows.element_size() == 2 else result).to(rows.dtype)
