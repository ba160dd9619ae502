"""Signal handlers, future callbacks and forked children that use a group."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError

from ds_accel.distributed import inference_all_reduce
from support.ranks import assert_passed, eventually, run_each, run_ranks

WAYS_TO_WAIT = [
    inference_all_reduce,
    dist.all_reduce,
    lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    lambda tensor: dist.group.WORLD.allreduce([tensor, torch.zeros_like(tensor)]).wait(),
]


def interrupt_rank_0(rank, handler, late=1.3):
    """Rank 0 gets a signal while it waits for rank 1, in the collective that comes next.

    A blocking call holds handlers off for a second.
    """
    dist.barrier()
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    else:
        time.sleep(late)


def handler_calls_collectives(rank):
    def save():
        dist.all_gather_object(everyone := [None, None], rank)
        saved.append(everyone)

    for all_reduce in WAYS_TO_WAIT:
        all_reduce(torch.ones(100_000))  # so that the next takes the shortcut
        saved = []
        interrupt_rank_0(rank, save)
        all_reduce(tensor := torch.ones(100_000))
        if rank:
            save()
        assert (tensor == 2).all() and saved == [[0, 1]]


def handler_waits_on_another_group(rank):
    side = dist.new_group(backend="gloo")
    interrupt_rank_0(rank, lambda: dist.barrier(side))
    dist.all_reduce(tensor := torch.ones(1_000_000))
    if rank:
        dist.barrier(side)
    assert (tensor == 2).all()


def handler_sees_a_prompt_collective_whole(rank):
    tensor, seen = torch.ones(4), []
    interrupt_rank_0(rank, lambda: seen.extend(tensor.tolist()), late=0.5)
    dist.all_reduce(tensor)
    assert rank or len(dist.group.WORLD.hosts) > 1 or (eventually(lambda: seen) == [2] * 4)


def ctrl_c_strikes_anywhere(rank):
    """It is never lost, and a group whose peers are healthy outlives it."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for number in range(60):
        all_reduce, stop = WAYS_TO_WAIT[number % 3], torch.zeros(2)
        if rank == 0:
            deadline = time.monotonic() + 5
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + number / 20_000)
                while time.monotonic() < deadline:
                    all_reduce(stop)
            all_reduce(torch.ones(2))
        while rank and not stop[0]:
            all_reduce(stop)


def handler_raises(rank):
    class PreemptedError(Exception):
        pass

    def stop():
        raise PreemptedError

    for all_reduce, late in zip(WAYS_TO_WAIT, (1.3, 0.8, 0.8, 0.8), strict=True):
        interrupt_rank_0(rank, stop, late)
        tensor = torch.ones(100_000)
        if rank:
            all_reduce(tensor)
        else:
            with pytest.raises(PreemptedError):
                all_reduce(tensor)
        assert (tensor == 2).all()


def handler_destroys_the_group(rank):
    interrupt_rank_0(rank, dist.destroy_process_group)
    dist.all_reduce(tensor := torch.ones(100_000))
    assert (tensor == 2).all() and dist.is_initialized() == bool(rank)


def handler_strikes_anywhere(rank):
    """The handler has a group of its own to use, so that the ranks need not get it in step."""
    alone, sums = dist.group.WORLD.split_group([rank]), []

    def handler(*_):
        alone.allreduce([tensor := torch.ones(1), torch.ones(1)]).wait()
        sums.append(tensor.item())
        if running:
            signal.setitimer(signal.ITIMER_REAL, 0.0007)

    running = True
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    for number in range(600):
        WAYS_TO_WAIT[number % 4](tensor := torch.ones(10))
        alone.allreduce([tensor, torch.ones(10)][: 1 + number % 2]).wait()
        assert (tensor == 2 + number % 2).all()
    running = False
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert set(sums) == {2}


def callbacks_wait_for_later_collectives(rank):
    time.sleep(0.2 * rank)
    tensors = [torch.full((3,), float(number)) for number in range(5)]
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors]

    def after_the_last(future):
        return future.value()[0] + futures[-1].wait()[0]

    def with_another(future):
        dist.all_reduce(total := torch.cat(future.value()[:1]))
        return total

    chained = [future.then(after_the_last) for future in futures[:-1]]
    assert [future.wait()[0].item() for future in chained] == [8, 10, 12, 14]
    assert futures[-1].then(with_another).wait().tolist() == [16] * 3
    assert eventually(lambda: sum(each.name == "ds_shm" for each in threading.enumerate()) <= 3)


def forked_child_is_refused(rank):
    inference_all_reduce(tensor := torch.ones(4))
    if rank == 0:
        if (child := os.fork()) == 0:
            refused = 0
            for call in [*WAYS_TO_WAIT, lambda tensor: dist.send(tensor, 1)]:
                try:
                    call(torch.full((4,), 1000.0))
                except DistBackendError as error:
                    refused += "a fork of the rank" in str(error)
            dist.group.WORLD.shutdown()
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(WAYS_TO_WAIT) + 1
    dist.all_reduce(tensor)
    assert tensor.tolist() == [4] * 4


CHECKS = {
    check.__name__: check
    for check in (
        *(handler_waits_on_another_group, handler_sees_a_prompt_collective_whole),
        ctrl_c_strikes_anywhere,
        *(handler_calls_collectives, handler_raises, handler_destroys_the_group),
        *(handler_strikes_anywhere, callbacks_wait_for_later_collectives, forked_child_is_refused),
    )
}


def check(rank):
    return run_each(rank, CHECKS)


@pytest.fixture(scope="module", params=[2, [[0], [1]]], ids=str)
def results(request):
    return run_ranks(check, request.param, backend=None, limit=200)


@pytest.mark.parametrize("name", CHECKS)
def test_reentry(results, name):
    assert_passed(results, name)
