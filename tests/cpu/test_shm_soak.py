"""Seeded runs of mixed collectives with random delays."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from ds_accel.distributed import inference_all_reduce
from support.adam import DTYPES
from support.collectives import OPS, inputs, reduced
from support.ranks import run_ranks

POOL = 400_000


def soak(rank, rounds):
    size, group = dist.get_world_size(), dist.group.WORLD
    shared, own = random.Random(1), random.Random(100 + rank)
    pools = {dtype: inputs(size, POOL, dtype) for dtype in DTYPES}
    answers = {(dtype, op.name): reduced(pools[dtype], op) for dtype in DTYPES for op in OPS}
    pending, checked = [], 0
    for number in range(rounds):
        dtype, op, kind = shared.choice(DTYPES), shared.choice(OPS), shared.randrange(6)
        count = int(2 ** shared.uniform(0, 16.5 if shared.random() < 0.1 else 11))
        start = shared.randrange(POOL - size * count)
        rows, answer = pools[dtype][:, start:], answers[dtype, op.name][start:]
        tensor, expected, work = rows[rank, :count].clone(), answer[:count], None
        if own.random() < 0.02:
            time.sleep(own.random() * 0.002)
        if kind == 0:
            inference_all_reduce(tensor, op)
        elif kind == 1:
            work = dist.all_reduce(tensor, op, async_op=own.random() < 0.5)
        elif kind == 2:
            work = group._reduce_scatter_base(tensor, rows[rank, : size * count], op)
            expected = answer[rank * count : (rank + 1) * count]
        elif kind == 3:
            tensor, expected = torch.empty(size, count, dtype=dtype), rows[:, :count]
            work = group._allgather_base(tensor, rows[rank, :count])
        elif kind == 4:
            work = dist.broadcast(tensor, number % size, async_op=own.random() < 0.5)
            expected = rows[number % size, :count]
        else:
            work, expected = dist.barrier(async_op=True), tensor
        pending.append((number, work, tensor, expected))
        while pending and (own.random() < 0.7 or number == rounds - 1):
            which, work, tensor, expected = pending.pop(0)
            if work:
                work.wait()
            assert torch.equal(tensor, expected), f"collective {which} is wrong"
            checked += 1
    return checked


@pytest.mark.parametrize(("hosts", "rounds"), [(2, 3000), (4, 3000), ([[0, 2], [1]], 200)], ids=str)
def test_a_short_run(hosts, rounds):
    assert set(run_ranks(soak, hosts, rounds)) == {rounds}


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_long_run(size):
    assert run_ranks(soak, size, 100_000, limit=1100) == [100_000] * size
