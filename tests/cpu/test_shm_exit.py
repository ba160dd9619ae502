"""Ranks that end through Python's own shutdown, which `run_ranks` skips."""

import json
import os
import signal
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def busy_in_torch(store):
    """A thread that is still here when Python shuts down aborts the process."""
    store.set("busy", "")
    deadline, matrix = time.monotonic() + 0.3, torch.ones(200, 200)
    while time.monotonic() < deadline:
        matrix @ matrix
    print("finished", flush=True)


def gloo_frees_a_tensor(rank, store):
    group, tensor = dist.new_group(backend="gloo"), torch.ones(1)
    if rank == 0:
        weakref.finalize(tensor, busy_in_torch, store)
        dist.all_reduce(tensor, group=group, async_op=True)
        del tensor
        store.set("queued", "")
        store.wait(["busy"])
    else:
        store.wait(["queued"])
        dist.all_reduce(tensor, group=group)


def queue_with_callback(store):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: busy_in_torch(store))
    store.set("queued", "")


def callback_runs(rank, store):
    if rank == 0:
        queue_with_callback(store)
    else:
        store.wait(["queued"])
        dist.all_reduce(torch.ones(1))


def callback_outlives_the_group(rank, store):
    callback_runs(rank, store)
    dist.destroy_process_group()


def error_with_a_call_queued(rank, store):
    if rank == 0:
        queue_with_callback(store)
        raise ValueError("the real cause")
    store.wait(["busy"])  # so rank 0 has not waited for us
    with pytest.raises(dist.DistBackendError, match=r"rank 0 left .*exited with an error"):
        for _ in range(2):
            dist.all_reduce(torch.ones(1))


ENDINGS = {
    gloo_frees_a_tensor: [0, 0],
    callback_runs: [0, 0],
    callback_outlives_the_group: [0, 0],
    error_with_a_call_queued: [1, 0],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    from support.processes import run

    folder = tmp_path_factory.mktemp("exits")
    done = run([sys.executable, __file__, folder], GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    return json.loads(done.stdout), folder


@pytest.mark.parametrize("ending", ENDINGS)
def test_background_threads_finish_before_python_shuts_down(outcomes, ending):
    statuses, folder = outcomes
    output = "".join((folder / f"{ending.__name__}.{rank}").read_text() for rank in range(2))
    assert statuses[ending.__name__] == ENDINGS[ending], output
    assert output.count("finished\n") == 1, output


def start_rank(ending, rank, folder):
    if child := os.fork():
        return child
    signal.alarm(60)
    output = os.open(folder / f"{ending.__name__}.{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    store = dist.FileStore(str(folder / f"{ending.__name__}.store"))
    dist.init_process_group("ds_shm", store=store, rank=rank, world_size=2)
    ending(rank, store)
    sys.exit()


if __name__ == "__main__":
    import ds_cpu  # noqa: F401

    statuses = {}
    for ending in ENDINGS:
        children = [start_rank(ending, rank, Path(sys.argv[1])) for rank in range(2)]
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        statuses[ending.__name__] = codes
    print(json.dumps(statuses))
