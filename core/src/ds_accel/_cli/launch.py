"""`ds-accel launch`: torchrun, with each rank started through `rank.py`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ds_accel._cli import cores, rank
from ds_accel._discovery import CORE_COMMANDS
from ds_accel._selection import get_accelerator
from ds_accel.errors import DsAccelError
from ds_accel.host import HostAccelerator

_TORCHRUNS_PORT = 29500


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

    environment = {rank.PLAN_VARIABLE: json.dumps(_plan(int(options.nproc_per_node)))}
    environment["OMP_NUM_THREADS"] = "1"  # keeps torchrun from warning; each rank sets its own
    meeting_place = options.rdzv_endpoint or options.master_port
    if options.nnodes in ("1", "1:1") and not meeting_place:
        options.standalone, options.local_addr = True, "127.0.0.1"
        environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    elif options.master_port is None:
        options.master_port = _TORCHRUNS_PORT
    python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    options.training_script_args = [*python, options.training_script, *options.training_script_args]
    options.training_script, options.module, options.no_python = rank.__name__, True, False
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


def _run(options: Any, environment: dict[str, str]) -> int:
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        first, failure = error.get_first_failure()
        ending = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
        print(f"ds-accel launch: rank {first} ended with {ending}", file=sys.stderr)
        return failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    except SignalException as error:
        return 128 + error.sigval
    finally:
        os.environ.clear()
        os.environ.update(before)
    return 0
