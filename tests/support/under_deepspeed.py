"""Running on the real DeepSpeed, and seeing which native code it reaches."""

import collections
import os
import socket
import sys
from pathlib import Path

from support.processes import ROOT
from support.ranks import run_ranks

BIN = Path(sys.executable).parent  # as the whole PATH, it has no compiler
PROGRAMS = ROOT / "tests/fixtures/deepspeed_programs"
SWITCHED_ON = {"DS_ACCEL_DEEPSPEED": "1", "PATH": str(BIN), "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def run_deepspeed_ranks(function, size, *arguments, **env):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(size)}
    return run_ranks(function, size, *arguments, backend=None, PATH=str(BIN), **rendezvous, **env)


def import_deepspeed(rank):
    import ds_deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    ds_deepspeed.install()
    import deepspeed

    return deepspeed


def count_native_calls():
    """A counter of calls to the library's Adam functions, and of shared-memory exchanges."""
    from ds_cpu import _library, _native

    calls, library = collections.Counter(), _library.library()
    function, start = _native._function, library.ds_shm_start

    def counted(name, call):
        def run(*arguments):
            calls[name] += 1
            return call(*arguments)

        return run

    _native._function = lambda name, variant: counted(f"ds_{name}", function(name, variant))
    library.ds_shm_start = counted("shared memory", start)
    return calls
