"""What programs written for gloo do with a group, beyond its plain collectives."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import DistBackendError, ReduceOp
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ds_accel.distributed import inference_all_reduce
from support.ranks import assert_passed, eventually, run_each, run_ranks

LONG = timedelta(seconds=20)


def overloads(rank):
    group = dist.group.WORLD

    def pair(first=0.0):
        return [torch.tensor([first + 10 * rank + peer]) for peer in range(2)]

    def on_root(tensors):
        return [] if rank else tensors

    for call, expected in [
        (lambda t: group.broadcast(t, root=1, timeout=LONG), [2, 2]),
        (lambda t: group.allreduce(tensor=t), [3, 3]),
        (lambda t: group.allreduce(tensors=[t], op=ReduceOp.MAX, timeout=LONG), [2, 2]),
        (lambda t: group.allreduce([t], opts=dist.AllreduceOptions()), [3, 3]),
        (lambda t: group.allreduce_coalesced([t, t]), [3, 3]),
        (lambda t: group.reduce([t]), [3, 2]),
        (lambda t: group.reduce(t, 1, ReduceOp.MIN), [1, 1]),
        (lambda t: group.scatter(t, on_root(pair(5.0)), 0), [5, 6]),
        (lambda t: group.reduce_scatter(t, pair(), op=ReduceOp.MAX), [10, 11]),
        (lambda t: group._reduce_scatter_base(t, torch.cat(pair())), [10, 12]),
        (lambda t: group.gather(on_root([torch.ones(1), t]), t.clone(), 0), [2, 2]),
        (lambda t: group.allgather([t, torch.ones(1)], t.clone(), timeout=LONG), [1, 1]),
        (lambda t: group.alltoall([torch.ones(1), t], pair()), [10, 11]),
        (lambda t: group.alltoall_base(t, t, [1 - rank, rank], [1 - rank, rank]), [1, 2]),
        (lambda t: group.barrier(timeout=LONG), [1, 2]),
        # These are ours alone.
        (lambda t: group.allreduce(t, opts=ReduceOp.MAX), [2, 2]),
        (lambda t: group.allreduce_coalesced([t], ReduceOp.MAX), [2, 2]),
        (lambda t: group.broadcast([t], 1), [2, 2]),
        (lambda t: group.broadcast(t), [1, 1]),
        (lambda t: group.reduce_scatter([t], [pair()], ReduceOp.MAX), [10, 11]),
        (lambda t: group._reduce_scatter_base(t, torch.cat(pair()), ReduceOp.MAX), [10, 11]),
        (lambda t: group.reduce_scatter_single(t, torch.cat(pair()), opts=ReduceOp.MAX), [10, 11]),
        (
            lambda t: group.reduce_scatter_tensor_coalesced([t], [torch.cat(pair())], ReduceOp.MAX),
            [10, 11],
        ),
    ]:
        assert call(tensor := torch.tensor([rank + 1.0])).wait(LONG)
        assert tensor.item() == expected[rank], call.__code__.co_firstlineno
    group.monitored_barrier(LONG, wait_all_ranks=True)


def views_that_gloo_gets_wrong(rank):
    numbers = torch.arange(8.0)
    dist.reduce(numbers[::2], 0)
    assert numbers.tolist() == ([0, 1, 4, 3, 8, 5, 12, 7], list(range(8)))[rank]
    dist.scatter(numbers[1::2], None if rank else [torch.full((4,), -1.0)] * 2, 0)
    assert (numbers[1::2] == -1).all()
    for _ in range(2):
        values = torch.full((3,), 1 + 2j)
        dist.all_reduce(values.conj().imag)
        assert (values == 1 + 4j).all()
    dist.group.WORLD.broadcast(values.conj() if rank else values, 0).wait()
    assert (values == (1 + 4j, 1 - 4j)[rank]).all()
    dist.all_reduce(flags := torch.tensor([True, False, bool(rank)]))
    assert flags.view(torch.uint8).tolist() == [1, 0, 1]


def refusals(rank):
    ones = torch.ones
    for call, message in [
        (lambda: dist.all_reduce(ones(4, dtype=torch.int16)), "int16 with SUM"),
        (lambda: dist.all_reduce(ones(4), ReduceOp.BOR), "float32 with BOR"),
        (lambda: dist.all_reduce(ones(4), dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
        (lambda: dist.all_reduce(ones(4).to_sparse(), ReduceOp.MAX), "only with SUM"),
        (lambda: dist.broadcast(ones(4).to_sparse(), 0), "dense tensors"),
        (lambda: dist.reduce_scatter(ones(2), [ones(1), ones(3)]), "needs 1 x 2"),
        (lambda: dist.all_to_all_single(ones(3), ones(3)), "3 rows equally"),
        (lambda: dist.all_to_all_single(ones(3), ones(3), [1, 1], [1, 2]), r"as \[1, 1\]"),
        (lambda: dist.group.WORLD.alltoall_base(ones(2).long(), ones(2), [], []), "one dtype"),
        (lambda: dist.all_to_all([ones(1)], [ones(1)]), "needs 2 outputs"),
        (lambda: dist.group.WORLD.split_group([0, 2]), "cannot split"),
        (lambda: dist.group.WORLD.merge_remote_group(dist.HashStore(), 2), "cannot merge"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
        dist.all_reduce(tensor := ones(2))
        assert tensor.tolist() == [2, 2]


def lists_that_differ(rank):
    for sizes in ([[4], [4, 4]], [[2, 3], [3, 2]], [[5], [2, 3]], [[1, 1], [1, 1, 0]]):
        pieces = [torch.ones(size) for size in sizes[rank]]
        wholes = [torch.ones(2 * size) for size in sizes[rank]]
        group = dist.group.WORLD
        for call, arguments in [
            (group.allreduce_coalesced, [pieces]),
            (group.allgather_into_tensor_coalesced, [wholes, pieces]),
            (group.reduce_scatter_tensor_coalesced, [pieces, wholes]),
        ]:
            with pytest.raises(DistBackendError, match=r"disagree.*other number or sizes"):
                call(*arguments).wait()
        assert (torch.cat(pieces + wholes) == 1).all()
    with pytest.raises(DistBackendError, match="disagree"):
        dist.reduce_scatter(torch.ones(1), [torch.ones(1 + 2 * (p != rank)) for p in range(2)])
    with pytest.raises(DistBackendError, match="not the size that the other expects"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2])
    dist.barrier()


def autograd_hears_what_it_does_on_gloo(rank):
    def changed(group):
        whole, piece, flags = torch.ones(2), torch.ones(1), []
        for call, output in [
            (lambda: dist.all_reduce(piece, group=group), piece),
            (lambda: dist.broadcast(piece, 0, group), piece),
            (lambda: dist.all_gather_into_tensor(whole, piece, group), whole),
            (lambda: dist.all_gather(list(whole.chunk(2)), piece, group), whole),
            (lambda: dist.reduce_scatter_tensor(piece, whole, group=group), piece),
            (lambda: dist.all_to_all(list(whole.chunk(2)), [piece] * 2, group), whole),
            (lambda: dist.all_to_all_single(whole, torch.ones(2), group=group), whole),
            (lambda: dist.gather(piece, None if rank else list(whole.chunk(2)), 0, group), whole),
        ] * 2:
            before = output._version
            call()
            flags.append(output._version > before)
        return flags

    assert changed(None) == changed(dist.new_group(backend="gloo"))


def joining(rank):
    for by_initial_size, alone in ((True, 0.5), (False, 1.0)):
        model, gradients = DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
        with model.join(divide_by_initial_world_size=by_initial_size):
            for _ in range(2 + 2 * rank):
                model.zero_grad()
                loss = model(torch.ones(1, 1)).sum()
                gc.collect()
                loss.backward()
                gradients.append(model.module.weight.grad.item())
        assert gradients == [1, 1, alone, alone][: 2 + 2 * rank]


def splitting(rank):
    world = dist.group.WORLD
    assert (world.split_group([1]) is None) == (rank == 0)
    for ranks in ([rank], [0, 1], [0, 1]):
        group = world.split_group(ranks, group_name=f"part {ranks}")
        group.allreduce(tensor := torch.ones(1)).wait()
        assert (tensor.item(), group.group_name) == (len(ranks), f"part {ranks}")
    world.get_group_store().set(f"from {rank}", "here")
    assert world.get_group_store().get(f"from {1 - rank}") == b"here"


def profiling(rank):
    piece, whole = torch.ones(2), torch.ones(4)

    def everything():
        dist.all_reduce(piece)
        inference_all_reduce(piece)
        dist.all_gather_into_tensor(whole, piece)
        dist.reduce_scatter_tensor(piece, whole)
        dist.all_to_all_single(whole, whole, async_op=True).wait()
        dist.broadcast(piece, 0)
        dist.barrier()

    everything()  # so that the shortcuts know these
    with torch.profiler.profile() as profile:
        everything()
    names = [event.name for event in profile.events()]
    assert [name.removeprefix("ds_shm:") for name in names if name.startswith("ds_shm:")] == [
        *("all_reduce", "all_reduce", "all_gather", "reduce_scatter"),
        *("all_to_all", "broadcast", "barrier"),
    ]
    assert "c10d::allreduce_" in names


def dispatch_modes(rank):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs)

    seen, tensor = [], torch.ones(2)
    dist.all_reduce(tensor)
    with Watching():
        dist.all_reduce(tensor)
    assert seen == [torch.ops.c10d.allreduce_.default] and tensor.tolist() == [4, 4]
    with torch.device("meta"):
        dist.all_reduce(tensor[::2])
        dist.all_reduce(torch.ones(2))
    assert tensor.tolist() == [8, 4]


def a_work_lives_while_torch_holds_it(rank):
    for late in (0, 0.1):
        time.sleep(late * rank)
        works = [dist.all_reduce(torch.ones(2), async_op=True), dist.barrier(async_op=True)]
        for _ in range(3):
            dist.barrier()
        boxes, references = [work.boxed() for work in works], list(map(weakref.ref, works))
        del works
        for _ in range(3):
            dist.barrier()
        assert dist.Work.unbox(boxes[0]).get_future().wait()[0].tolist() == [2, 2]
        assert dist.Work.unbox(boxes[1]).wait()
        del boxes
        for _ in range(3):
            dist.barrier()
        assert eventually(lambda references=references: all(each() is None for each in references))


def memory_outlives_its_tensor(rank):
    time.sleep(0.3 * rank)
    tensors = [torch.ones(2**22), torch.ones(2**23)[::2], torch.ones(2**22)]
    views = [tensor[-4:] for tensor in tensors[1:]]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for tensor in tensors:
        tensor.data = torch.zeros(3)
    for work in works:
        work.wait()
    assert torch.cat(views).tolist() == [2] * 8 and not torch.cat(tensors).any()


def memory_that_is_freed_is_noticed(rank):
    dist.barrier()
    time.sleep(1.0 * rank)
    work = dist.all_reduce(tensor := torch.ones(2**22), async_op=True)
    if rank == 0:
        time.sleep(0.1)
        tensor.untyped_storage().resize_(0)
    with pytest.raises(DistBackendError, match="freed or resized"):
        work.wait()


def results_do_not_linger(rank):
    for late in (0, 0.1):
        time.sleep(late * rank)
        dist.broadcast(tensor := torch.ones(100_000), 0)
        gathered = functional.wait_tensor(functional.all_gather_tensor(tensor, 0, dist.group.WORLD))
        memory = [weakref.ref(each.untyped_storage()) for each in (tensor, gathered)]
        del tensor, gathered
        assert eventually(lambda memory=memory: all(each() is None for each in memory))


def timeouts(rank):
    dist.barrier()
    if rank:
        time.sleep(1)
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    if not rank:
        with pytest.raises(DistBackendError, match="timed out"):
            work.wait(timedelta(seconds=0.1))
    assert work.wait() and tensor.item() == 2
    if rank:
        time.sleep(1.5)
        return
    with pytest.raises(DistBackendError, match=r"timed out after 0\.3 s waiting for rank 1"):
        dist.group.WORLD.allreduce(tensor, timeout=timedelta(seconds=0.3)).wait()


CHECKS = {
    check.__name__: check
    for check in (
        *(overloads, views_that_gloo_gets_wrong, refusals, lists_that_differ, joining, splitting),
        a_work_lives_while_torch_holds_it,
        *(profiling, dispatch_modes, memory_outlives_its_tensor, memory_that_is_freed_is_noticed),
        *(results_do_not_linger, timeouts, autograd_hears_what_it_does_on_gloo),
    )
}
BETWEEN_HOSTS = ["overloads", "views_that_gloo_gets_wrong", "lists_that_differ", "joining"]


def check(rank, names):
    return run_each(rank, {name: CHECKS[name] for name in names})


@pytest.fixture(scope="module")
def on_one_host():
    return run_ranks(check, 2, list(CHECKS), backend=None)


@pytest.fixture(scope="module")
def on_two_hosts():
    return run_ranks(check, [[0], [1]], BETWEEN_HOSTS, backend=None)


@pytest.mark.parametrize("name", CHECKS)
def test_on_one_host(on_one_host, name):
    assert_passed(on_one_host, name)


@pytest.mark.parametrize("name", BETWEEN_HOSTS)
def test_on_two_hosts(on_two_hosts, name):
    assert_passed(on_two_hosts, name)
