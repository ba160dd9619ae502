"""`ds-accel launch`: torchrun, with each rank started through `rank.py`."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ds_accel._cli import cores, failures, lifeline, rank
from ds_accel._discovery import CORE_COMMANDS
from ds_accel._selection import get_accelerator
from ds_accel.errors import DsAccelError
from ds_accel.host import HostAccelerator

_TORCHRUNS_PORT = 29500
_LOGGERS = ("multiprocessing.api", "agent.server.api")
_NOISE = ("failed (exitcode", "Sending process", "Received %s death signal")


def main(argv: Sequence[str]) -> int:
    parser = torchrun.get_args_parser()
    parser.prog = "ds-accel launch"
    parser.description = f"{CORE_COMMANDS['launch']}. The other options are torchrun's."
    parser.add_argument("-n", dest="nproc_per_node", metavar="N", help="ranks on this machine")
    parser.set_defaults(master_port=None)  # older torch has a fixed one, on which jobs would clash
    options = parser.parse_args(argv)
    if not options.nproc_per_node.isdecimal() or int(options.nproc_per_node) < 1:
        parser.error(f"-n takes a whole number of at least 1, not {options.nproc_per_node!r}")
    if options.run_path:
        parser.error("--run-path would start ranks without their cores; leave it out")
    if not (options.module or options.no_python or os.path.exists(options.training_script)):
        raise DsAccelError(f"there is no script {options.training_script}")

    plan = {"shares": _plan(int(options.nproc_per_node)), "python": not options.no_python}
    environment = {"OMP_NUM_THREADS": "1"}  # keeps torchrun from warning; each rank sets its own
    environment["PYTHONPATH"] = rank.startup_path()
    meeting_place = options.rdzv_endpoint or options.master_port
    if options.nnodes in ("1", "1:1") and not meeting_place:
        options.standalone, options.local_addr = True, "127.0.0.1"
        environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    elif options.master_port is None:
        options.master_port = _TORCHRUNS_PORT
    python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    options.training_script_args = [*python, options.training_script, *options.training_script_args]
    options.training_script, options.module, options.no_python = rank.__name__, True, False
    with lifeline.offer() as address, tempfile.TemporaryFile() as journal, _quiet_torchrun():
        plan.update(launcher=os.getpid(), lifeline=address)
        environment[rank.PLAN_VARIABLE] = json.dumps(plan)
        environment[failures.JOURNAL_VARIABLE] = f"/proc/{os.getpid()}/fd/{journal.fileno()}"
        return _run(options, environment)


def _plan(ranks: int) -> list[dict[str, Any]]:
    accelerator = get_accelerator()
    if accelerator.device_type != "cpu" and ranks > accelerator.device_count():
        raise DsAccelError(
            f"{ranks} ranks need {ranks} {accelerator.name} devices, and there are "
            f"{accelerator.device_count()}; DS_ACCEL_DEVICE=cpu runs them on the host"
        )
    allowed = os.sched_getaffinity(0)
    shares = cores.share_out(cores.read_nodes(allowed), ranks)
    if shares is None:
        print(f"ds-accel launch: {ranks} ranks must share {len(allowed)} CPUs", file=sys.stderr)
    host = get_accelerator("cpu")
    quota = host.core_count() if isinstance(host, HostAccelerator) else len(allowed)
    limit = max(1, quota // ranks) if quota < len(allowed) else len(allowed)
    return [
        {
            "cpus": [cpu for core in share for cpu in core],
            "threads": os.environ.get("OMP_NUM_THREADS") or str(min(len(share), limit)),
        }
        for share in shares or [[sorted(allowed)]] * ranks
    ]


@contextlib.contextmanager
def _quiet_torchrun() -> Iterator[None]:
    """Drop torchrun's account of ending the ranks. Its other warnings still show."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOGLEVEL" in os.environ or not str(record.msg).startswith(_NOISE)

    with contextlib.ExitStack() as stack:
        for name in _LOGGERS:
            logger = logging.getLogger(f"torch.distributed.elastic.{name}")
            logger.addFilter(keep)
            stack.callback(logger.removeFilter, keep)
        yield


def _blame(error: ChildFailedError) -> int:
    # They are listed as they ended. torchrun's own choice goes by whole seconds and error files.
    first, failure = next(iter(error.failures.items()))
    status = failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    ending = failure.signal_name() if failure.exitcode < 0 else f"status {status}"
    if status == 128 + signal.SIGKILL:
        ending += "; the kernel's out-of-memory killer ends processes that way"
    if status != failures.CLOSED_PIPE:
        failures.say("launch", f"rank {first} ended with {ending}")
    return status


def _run(options: Any, environment: dict[str, str]) -> int:
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        return _blame(error)
    except SignalException as error:
        return 128 + error.sigval
    finally:
        os.environ.clear()
        os.environ.update(before)
    return 0
