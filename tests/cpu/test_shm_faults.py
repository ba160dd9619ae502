"""Dead, stalled and disagreeing ranks, and memory that runs out."""

import atexit
import os
import resource
import signal
import threading
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

from ds_accel import DsAccelError
from ds_accel.distributed import inference_all_reduce
from support.ranks import join_group, run_ranks

HOSTS = [3, [[0, 1], [2]], [[0], [1, 2]]]


def wait_for_file(name):
    path, deadline = Path(os.environ["TEST_FOLDER"], name), time.monotonic() + 30
    while not list(path.parent.glob(name)) and time.monotonic() < deadline:
        time.sleep(0.02)


def lose_rank_2(rank, asynchronous):
    dist.barrier()
    if rank == 2:
        if asynchronous and os.fork() == 0:  # like a data loader's worker, it outlives its parent
            wait_for_file("0.*")
            os._exit(0)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        work = dist.all_reduce(torch.ones(10), async_op=asynchronous)
        work.get_future().wait()
    waited = time.monotonic() - start
    with pytest.raises(DistBackendError, match="no longer"):
        dist.barrier()
    return str(caught.value), waited


@pytest.mark.parametrize(
    ("hosts", "asynchronous"), [(3, True), *((h, False) for h in HOSTS)], ids=str
)
def test_a_dead_peer_is_named_within_five_seconds(hosts, asynchronous):
    for message, waited in run_ranks(lose_rank_2, hosts, asynchronous, dying=[2])[:2]:
        assert "rank 2 died" in message
        assert waited < 5


def stall_rank_2(rank):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if rank == 2:
        return wait_for_file("0.*"), wait_for_file("1.*")
    start, busy = time.monotonic(), time.process_time()
    with pytest.raises(RuntimeError) as caught:
        inference_all_reduce(torch.ones(10))
    return str(caught.value), time.monotonic() - start, time.process_time() - busy


@pytest.mark.parametrize("hosts", HOSTS[:2], ids=str)
def test_a_stalled_peer_raises_at_the_timeout_and_waiting_sleeps(hosts):
    for message, waited, busy in run_ranks(stall_rank_2, hosts)[:2]:
        assert "timed out" in message.lower() and (hosts != 3 or "rank 2" in message)
        assert waited > 0.9 and busy < 0.3


def interrupted(rank, asynchronous):
    if rank == 1:
        return wait_for_file("0.*")
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dist.all_reduce(torch.ones(3), async_op=asynchronous).wait()
    return "interrupted"


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("hosts", [2, [[0], [1]]], ids=str)
def test_ctrl_c_works_while_waiting(hosts, asynchronous):
    assert run_ranks(interrupted, hosts, asynchronous)[0] == "interrupted"


def disagree(rank):
    odd, messages = rank == 2, []
    for count, dtype, op in [
        (9, torch.float32, ReduceOp.SUM),
        (0, torch.float32, ReduceOp.SUM),
        (500_000, torch.float32, ReduceOp.SUM),
        (8, torch.int32, ReduceOp.SUM),
        (8, torch.int8, ReduceOp.SUM),
        (8, torch.float32, ReduceOp.MAX),
        (8, torch.float32, ReduceOp.PRODUCT),
    ]:
        tensor = torch.ones(count, dtype=dtype) if odd else torch.ones(8)
        with pytest.raises(DistBackendError, match="disagree") as caught:
            inference_all_reduce(tensor, op if odd else ReduceOp.SUM)
        assert (tensor == 1).all()
        messages.append(str(caught.value))
    with pytest.raises(DistBackendError, match="root 1"):
        dist.broadcast(torch.ones(1), int(odd))
    with pytest.raises(DistBackendError, match="barrier"):
        dist.barrier() if odd else dist.gather(torch.ones(1), dst=2)
    for call in (dist.all_reduce, inference_all_reduce):
        with pytest.raises(RuntimeError, match="cannot reduce" if odd else "invalid arguments"):
            call(tensor := torch.ones(8), ReduceOp.BAND if odd else ReduceOp.SUM)
        assert (tensor == 1).all()
    with pytest.raises(RuntimeError, match="cannot split" if odd else "invalid arguments"):
        dist.all_to_all_single(torch.ones(3 + odd), torch.ones(3 + odd))
    inference_all_reduce(tensor := torch.ones(8))
    return messages[0], float(tensor[0])


@pytest.mark.parametrize("hosts", HOSTS, ids=str)
def test_ranks_that_disagree_all_get_an_error_and_can_go_on(hosts):
    results = run_ranks(disagree, hosts)
    assert results[0][0] == (
        "ds_shm: ranks disagree: rank 0 called all_reduce(float32, 8 elements, SUM), "
        "but rank 2 called all_reduce(float32, 9 elements, SUM)"
    )
    assert [total for _, total in results] == [3] * 3


def bad_arguments(rank):
    freed = torch.ones(4)
    inference_all_reduce(freed)
    view = freed[2:]
    inference_all_reduce(view)
    freed.untyped_storage().resize_(0)
    for call, message in [
        (lambda: inference_all_reduce(freed), "freed"),
        (lambda: inference_all_reduce(view), "freed"),
        (lambda: inference_all_reduce(torch.ones(4, device="meta")), "CPU tensors"),
        (lambda: inference_all_reduce(torch.ones(1).expand(4)), "expanded"),
        (lambda: inference_all_reduce(torch.ones(4).long(), ReduceOp.AVG), "int64 with AVG"),
        (lambda: dist.all_gather([torch.ones(3)] * 2, torch.ones(2)), "needs 2 x 2"),
        (lambda: dist.broadcast(torch.ones(1), 2), "root 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    dist.barrier()
    group = dist.group.WORLD
    dist.destroy_process_group()
    with pytest.raises(DistBackendError, match="destroyed"):
        inference_all_reduce(torch.ones(4), group=group)
    return True


def test_bad_arguments_raise_and_leave_the_group_working():
    assert run_ranks(bad_arguments, 2) == [True, True]


def own_segments():
    links = [link for link in Path("/proc/self/fd").iterdir() if "ds_shm" in str(link.resolve())]
    return {link.stat().st_ino: link.stat() for link in links}.values()


def short_of_memory(rank):
    if rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        join_group(rank)
    inference_all_reduce(tensor := torch.ones(3))
    assert tensor.tolist() == [3] * 3 and not own_segments()
    return [str(warning.message) for warning in caught]


def test_if_one_rank_gets_no_memory_all_use_gloo_with_one_warning():
    (warning,) = [text for texts in run_ranks(short_of_memory, 3, backend=None) for text in texts]
    assert "using gloo, because rank 1 could not get shared memory" in warning


def short_of_files(rank):
    """Rank 1 is allowed one more open file each time, until its group is whole."""
    outcomes, soft_and_hard = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    before = len(os.listdir("/proc/self/fd"))
    whole = dist.new_group()
    needed = len(os.listdir("/proc/self/fd")) - before
    for lacking in (3, 2, 1):
        if rank == 1:
            highest = max(map(int, os.listdir("/proc/self/fd")))
            while (spare := os.open(os.devnull, os.O_RDONLY)) < highest:
                pass  # fills the gaps, since the limit is on the numbers
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (spare + 1 + needed - lacking, soft_and_hard[1])
            )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            group = dist.new_group()
        resource.setrlimit(resource.RLIMIT_NOFILE, soft_and_hard)
        dist.all_reduce(tensor := torch.ones(1), group=group)
        outcomes.append((group.hosts, tensor.item(), [str(each.message) for each in caught]))
    return whole.hosts, outcomes


def test_too_few_files_for_shared_memory_gives_a_warning():
    whole, outcomes = run_ranks(short_of_files, 2)[0]
    assert whole == [[0, 1]]
    for hosts, total, (warning,) in outcomes:
        assert (hosts, total) == ([[0], [1]], 2)
        assert "using gloo" in warning and "rank 1 could not" in warning


def misconfigured(rank):
    os.environ["DS_CPU_ISA"] = "mmx" if rank else ""
    with pytest.raises(DsAccelError) as caught:
        join_group(rank)
    return str(caught.value)


def test_one_ranks_bad_setting_raises_on_all():
    assert all("mmx" in message for message in run_ranks(misconfigured, 2, backend=None))


def measure_memory(rank, groups):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(groups):
            inference_all_reduce(torch.ones(2), group=dist.new_group())
    inference_all_reduce(torch.ones(2**23))
    assert {segment.st_mode & 0o777 for segment in own_segments()} == {0o600}
    return sum(segment.st_blocks * 512 for segment in own_segments())


def test_memory_is_private_and_bounded_whatever_the_tensors_and_groups():
    assert 0 < run_ranks(measure_memory, 8, 0)[0] < 9 * 2**20
    assert 30 * 2**20 < run_ranks(measure_memory, 2, 130)[0] <= 2 * 16 * 2**20


def all_killed(rank):
    inference_all_reduce(torch.ones(100))
    assert own_segments()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_nothing_is_left_after_sigkill():
    before = set(os.listdir("/dev/shm"))
    assert run_ranks(all_killed, 2, dying=[0, 1]) == [None, None]
    assert set(os.listdir("/dev/shm")) <= before


def sum_of(rank, value):
    totals = set()
    for _ in range(500):
        inference_all_reduce(tensor := torch.full((100,), value))
        totals |= set(tensor.tolist())
    return totals


def test_two_jobs_at_once_never_meet():
    results = {}
    jobs = [
        threading.Thread(target=lambda v=value: results.update({v: run_ranks(sum_of, 2, v)}))
        for value in (1.0, 100.0)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, jobs))
    assert results == {1: [{2}, {2}], 100: [{200}, {200}]}


def leave_without_waiting(rank):
    tensor = torch.ones(2**20)
    time.sleep(0.3 * rank)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        atexit._run_exitfuncs()
        os._exit(0)
    work.wait()
    return tensor.unique().tolist()


def test_a_clean_exit_finishes_what_is_queued():
    assert run_ranks(leave_without_waiting, 2, dying=[0]) == [None, [2]]
