"""Every collective gives the right answer, on one host and on several."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from ds_accel import distributed
from ds_accel.distributed import inference_all_reduce
from ds_cpu._library import runnable_variants
from support.adam import DTYPES, assert_identical
from support.collectives import OPS, inputs, reduced, without_gloo
from support.ranks import join_group, run_ranks

COUNTS = [0, 1, 31, 33, 2049, 300_007]
LAYOUTS = [1, 2, 3, 8, [[0, 2, 3], [1]], [[0, 1], [2, 3, 4]], [[0], [1]]]


@without_gloo
def check_all_reduce(rank):
    size = dist.get_world_size()
    for dtype in DTYPES:
        for op in OPS:
            for count in COUNTS:
                rows = inputs(size, count, dtype)
                for _ in range(2):  # the second call takes the shortcut
                    guarded = torch.full((count + 66,), 7, dtype=dtype)
                    tensor = guarded[33:-33].copy_(rows[rank])
                    inference_all_reduce(tensor, op)
                    assert_identical(tensor, reduced(rows, op))
                    assert (guarded[:33] == 7).all() and (guarded[-33:] == 7).all()
        rows = inputs(size, 60, dtype)
        for view in (lambda t: t, lambda t: t.view(6, 10).t(), lambda t: t[::2]) * 2:
            tensor, expected = rows[rank].clone(), rows[rank].clone()
            view(expected).copy_(view(reduced(rows, ReduceOp.SUM)))
            version = tensor._version
            inference_all_reduce(view(tensor))
            assert_identical(tensor, expected)
            assert tensor._version > version
    return getattr(dist.group.WORLD, "hosts", None)


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
def test_inference_all_reduce(hosts):
    expected = [list(range(hosts))] if isinstance(hosts, int) else hosts
    assert run_ranks(check_all_reduce, hosts)[0] == expected


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("variant", runnable_variants()[:-1])
def test_the_other_instruction_sets(variant, size):
    assert run_ranks(check_all_reduce, size, DS_CPU_ISA=variant)[0] == [list(range(size))]


def test_inference_all_reduce_on_a_plain_gloo_group():
    assert run_ranks(check_all_reduce, 3, backend="gloo") == [None] * 3


def random_sums(rank):
    gloo, results = dist.new_group(backend="gloo"), []
    for dtype in DTYPES:
        for op in (ReduceOp.SUM, ReduceOp.MAX):
            tensor = torch.randn(70_001, generator=torch.Generator().manual_seed(rank)).to(dtype)
            oracle = tensor.double()
            dist.all_reduce(oracle, op, gloo)
            special = [[torch.nan, 1, 1], [torch.inf, -torch.inf, 1], [1, torch.inf, 1]]
            tensor[:3] = torch.tensor(special)[:, rank]
            oracle[:3] = torch.tensor([torch.nan, torch.inf, torch.inf])
            oracle[1] = torch.nan if op == ReduceOp.SUM else torch.inf
            inference_all_reduce(tensor, op)
            torch.testing.assert_close(tensor, oracle.to(dtype), equal_nan=True)
            results.append(tensor.view(torch.uint8))
    return results


def test_bits_are_the_same_on_every_rank_and_in_every_run():
    results = run_ranks(random_sums, 3) + run_ranks(random_sums, 3)
    assert_identical(results[1:], results[:-1])


@without_gloo
def check_backend(rank):
    size = dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int32):
        for count in (0, 5, 100_003):
            rows = inputs(size, size * count, dtype)
            for op in OPS if dtype.is_floating_point else [ReduceOp.SUM, ReduceOp.MIN]:
                output = torch.empty(count, dtype=dtype)
                dist.group.WORLD._reduce_scatter_base(output, rows[rank], op).wait()
                assert_identical(output, reduced(rows, op).view(size, count)[rank])
            tensor = rows[rank].clone()
            dist.all_reduce(tensor)
            assert_identical(tensor, reduced(rows, ReduceOp.SUM))
            dist.reduce_scatter(output, list(rows[rank].view(size, count)))
            assert_identical(output, tensor.view(size, count)[rank])
    for dtype in (torch.bool, torch.float16, torch.complex64):
        for count in (0, 3, 300_001):
            rows = inputs(size, count, dtype)
            whole = torch.zeros_like(rows)
            whole[rank] = rows[rank]
            dist.group.WORLD._allgather_base(whole, whole[rank]).wait()
            assert_identical(whole, rows)
            strided = torch.zeros(count, size, dtype=dtype).t()
            dist.all_gather(list(strided), rows[rank])
            assert_identical(strided, rows)
            for root in range(size):
                strided[0] = rows[rank]
                dist.broadcast(strided[0], root)
                assert_identical(strided[0], rows[root])
    names = [None] * size
    dist.all_gather_object(names, "x" * rank)
    assert names == ["x" * peer for peer in range(size)]
    time.sleep(0.2 * (rank == size - 1))
    arrived = time.monotonic()
    dist.barrier()
    return arrived, time.monotonic()


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
def test_the_backends_own_collectives(hosts):
    arrivals, departures = zip(*run_ranks(check_backend, hosts), strict=True)
    assert max(arrivals) <= min(departures)


def asynchronous(rank):
    other = dist.new_group()
    first, second, third = (torch.full((200_000,), rank + 1.0) for _ in range(3))
    # Opposite orders on two groups would deadlock if async_op blocked.
    calls = [(first, None), (second, other)][:: 1 - 2 * rank]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]
    for work in works:
        work.wait()

    def chained(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(third, async_op=True)
    future = work.get_future().then(chained)
    if rank == 0:
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
    assert (future.wait() == 6).all()

    time.sleep(0.1 * rank)
    queued = [torch.full((3,), float(i)) for i in range(20)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in queued]
    inference_all_reduce(first)
    assert all(work.is_completed() for work in works)
    assert [float(tensor[0]) for tensor in queued] == list(range(0, 40, 2))
    return first.unique().tolist(), second.unique().tolist()


def test_async_calls_do_not_block_and_keep_their_order():
    assert run_ranks(asynchronous, 2) == [([6], [3])] * 2


def from_threads(rank):
    groups, leaves = [dist.new_group() for _ in range(3)], []

    def backward(group):
        leaf = torch.ones(5, requires_grad=True)
        leaf.register_post_accumulate_grad_hook(lambda t: dist.all_reduce(t.grad, group=group))
        for _ in range(10):
            (leaf * rank).sum().backward()
        leaves.append(leaf.grad[0].item())

    threads = [threading.Thread(target=backward, args=(group,)) for group in groups]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    return leaves


def test_calls_from_autograd_on_other_threads():
    assert run_ranks(from_threads, 2) == [[1023] * 3] * 2


def in_subgroups(rank):
    groups, tensor = (
        [dist.new_group(ranks) for ranks in ([0, 3], [1, 2, 3])],
        torch.tensor(10.0**rank),
    )
    for group in groups:
        if dist.get_rank(group) >= 0:
            inference_all_reduce(tensor, group=group)
        else:
            with pytest.raises(ValueError, match="not a member"):
                inference_all_reduce(tensor, group=group)
    return float(tensor)


def test_subgroups():
    assert run_ranks(in_subgroups, 4) == [1001, 1111, 1111, 1111]


def again_and_again(rank):
    store, held = None, []
    for _ in range(25):
        store = join_group(rank, store=store)  # as under torchrun, the store outlives the group
        tensor = torch.ones(3)
        inference_all_reduce(tensor)
        dist.all_reduce(tensor, ReduceOp.PRODUCT, dist.new_group(), async_op=True).wait()
        assert tensor.tolist() == [4] * 3
        dist.destroy_process_group()
        held.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
    return [late - early for early, late in zip(held[2], held[-1], strict=True)]


def test_destroy_then_init_leaks_no_file_or_thread():
    assert all(max(growth) <= 2 for growth in run_ranks(again_and_again, 2, backend=None))


def alone(rank):
    distributed.init_process_group()
    inference_all_reduce(tensor := torch.tensor([3.0]), ReduceOp.AVG)
    return dist.get_backend(), dist.get_world_size(), float(tensor)


def test_without_a_launcher_it_is_a_group_of_one():
    assert run_ranks(alone, 1, backend=None) == [("ds_shm", 1, 3)]
