"""Checks that need a fresh process: a light import, an honest probe, and collectives."""

from __future__ import annotations

import os
import subprocess
import sys

from ds_accel._discovery import Plugin
from ds_accel.conformance._results import require
from ds_accel.offers import DeviceOffer

_SECONDS = 120

_IMPORT = """
import pkgutil, sys
module = pkgutil.resolve_name(sys.argv[1])
for hook in ("ds_devices", "ds_contracts", "ds_ops", "ds_commands"):
    list(getattr(module, hook, list)() or ())
if heavy := [name for name in ("torch", "numpy", "triton") if name in sys.modules]:
    sys.exit(f"listing the plugin imports {', '.join(heavy)}; leave that to probes and loaders")
"""

_PROBE = """
import os, sys, traceback, torch
from ds_accel._selection import device_offers, get_accelerator
offer = next(offer for _, offer in device_offers() if offer.name == sys.argv[1])
probe = offer.probe()
if probe != offer.probe():
    sys.exit("the probe gives different answers")
if probe.state != "ready":
    sys.exit(None if probe.reason else f"the probe says {probe.state} and gives no reason")
if os.fork() == 0:  # a probe that made a device context spoils this child
    try:
        one = torch.ones(1, device=get_accelerator(offer.name).device())
        os._exit(int((one + one).item() != 2))
    except BaseException as error:
        print(f"the probe says ready, but after a fork: {error}".splitlines()[0], file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""

_COLLECTIVES = """
import sys, torch, torch.distributed as dist
from ds_accel import get_accelerator
accelerator = get_accelerator(sys.argv[1])
backend = accelerator.communication_backend_name()
dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
values = torch.arange(4.0, device=accelerator.device())
words = values.int()
for op in [dist.ReduceOp.SUM] + [dist.ReduceOp.AVG] * accelerator.supports_reduce_avg():
    dist.all_reduce(values, op)
dist.all_reduce(words, dist.ReduceOp.MAX)
dist.broadcast(values.view(torch.uint8), 0)
dist.all_to_all_single(exchanged := torch.empty_like(words), words)
dist.all_gather([gathered := torch.empty_like(words)], exchanged)
results = values.tolist(), gathered.tolist()
dist.destroy_process_group()
if results != ([0, 1, 2, 3],) * 2:
    sys.exit(f"on one rank, the collectives of {backend} turn 0, 1, 2, 3 into {results}")
"""


def collectives(offer: DeviceOffer) -> None:
    _run(_COLLECTIVES, offer.name)


def light_import(plugin: Plugin) -> None:
    _run(_IMPORT, plugin.target)


def honest_probe(offer: DeviceOffer) -> None:
    _run(_PROBE, offer.name)


def _run(source: str, argument: str) -> None:
    done = subprocess.run(
        [sys.executable, "-c", source, argument],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        text=True,
        timeout=_SECONDS,
        check=False,
    )
    last_words = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
    require(done.returncode == 0, last_words[0])
