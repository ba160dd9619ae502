"""Running a test's function on several ranks, forked from a server that has torch imported."""

import atexit
import contextlib
import ctypes
import gc
import inspect
import io
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from ds_accel import FallbackWarning
from support.processes import missing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
        *(
            "pytest",
            "transformers.modeling_utils",
            "transformers.models.auto.modeling_auto",
            "transformers.models.llama.modeling_llama",
            "transformers.trainer",
            "peft",
        ),
    ]
)
_NO_NAMESPACES = 77


def run_ranks(
    function, hosts, *arguments, backend="ds_shm", timeout=60, limit=200, dying=(), **env
):
    """Each rank's result of `function(rank, *arguments)`.

    `hosts` is a number of ranks, or lists of ranks. Each list then gets its own process namespace,
    and so really cannot see the others' memory. Only the ranks in `dying` may give no result.
    """
    hosts = [list(range(hosts))] if isinstance(hosts, int) else hosts
    size = sum(map(len, hosts))
    with tempfile.TemporaryDirectory() as folder:
        job = (
            inspect.getfile(inspect.unwrap(function)),
            function.__name__,
            arguments,
            backend,
            timeout,
            size,
            folder,
        )
        processes = [
            _CONTEXT.Process(target=_host, args=(ranks, len(hosts) > 1, env, job))
            for ranks in hosts
        ]
        deadline = time.monotonic() + limit
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                if process.is_alive():
                    os.killpg(process.pid, signal.SIGKILL)
        if any(process.exitcode == _NO_NAMESPACES for process in processes):
            missing("permission to create process namespaces")
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        files = [Path(folder, f"{rank}.result") for rank in range(size)]
        lost = [rank for rank in range(size) if not files[rank].exists() and rank not in dying]
        assert not lost, f"ranks {lost} crashed or hung"
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def _host(ranks, isolate, env, job):
    gc.freeze()  # or each rank's collections would visit, and so copy, all that the server imported
    os.setsid()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "DS_ACCEL_DEVICE": "cpu", **env})
    if isolate:
        libc, user, processes, mounts = ctypes.CDLL(None), 0x10000000, 0x20000000, 0x20000
        uid, gid = os.getuid(), os.getgid()
        if libc.unshare(processes | mounts | (user if uid else 0)):
            os._exit(_NO_NAMESPACES)
        if uid:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        recursively_private = 0x4000 | 0x40000
        if libc.mount(b"none", b"/", None, recursively_private, None) or libc.mount(
            b"proc", b"/proc", b"proc", 0, None
        ):
            os._exit(_NO_NAMESPACES)
    for rank in ranks:
        if os.fork() == 0:
            _rank(rank, *job)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _rank(rank, file, name, arguments, backend, timeout, size, folder):
    try:
        atexit._clear()  # those are the fork server's
        torch.set_num_threads(1)
        torch.manual_seed(0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("error", FallbackWarning)
        function = runpy.run_path(file)[name]
        os.environ.update(TEST_FOLDER=folder, TEST_SIZE=str(size))
        if backend:
            join_group(rank, backend, timeout)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
    finally:
        sys.stdout.flush()
        os._exit(0)


def run_program(size, *command, cwd=None, **env):
    """A script or `ds-accel`, as torchrun would run it but with no imports to wait for.

    Returns what the ranks printed.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), **env}
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)) | {"OMP_NUM_THREADS": "1"}
    job = list(map(str, command)), cwd or os.getcwd()
    said = run_ranks(_be_program, size, *job, backend=None, limit=550, **env)
    stdout, stderr = map("".join, zip(*said, strict=True))
    return SimpleNamespace(stdout=stdout, stderr=stderr)


def _be_program(rank, command, cwd):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(cwd)
    warnings.simplefilter("default", FallbackWarning)
    sys.argv, sys.stdout, sys.stderr = command, io.StringIO(), io.StringIO()
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if os.environ.get("DS_ACCEL_DEEPSPEED"):  # as its start-up file would
        import_module("ds_deepspeed").install()
    if command[0] == "ds-accel":
        status = import_module("ds_accel._cli").main()
    else:
        status = runpy.run_path(command[0], run_name="__main__") and 0
    said = [stream.seek(0) or stream.read() for stream in (sys.stdout, sys.stderr)]
    assert not status, said
    return said


def join_group(rank, backend="ds_shm", timeout=60, store=None):
    import ds_cpu  # noqa: F401

    size = int(os.environ["TEST_SIZE"])
    store = store or dist.FileStore(f"{os.environ['TEST_FOLDER']}/store")
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    return store


def run_each(rank, checks):
    """Several checks on one set of ranks, each in a new group. Gives each one's error, or None."""
    errors, store = {}, None
    for name, check in checks.items():
        store = join_group(rank, timeout=20, store=store)
        try:
            check(rank)
            errors[name] = None
        except Exception:
            errors[name] = f"rank {rank}: {traceback.format_exc()}"
        if dist.is_initialized():
            dist.destroy_process_group()
    return errors


def eventually(condition):
    """For what a background thread does a moment after a collective has ended."""
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def assert_passed(results, name):
    errors = [each[name] for each in results if each[name]]
    assert not errors, "\n".join(errors)
