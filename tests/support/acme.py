"""The example device: a device type of its own, which refuses what real ones refuse."""

import os
import shutil
import sys
from importlib import import_module

from support.plugins import Site
from support.processes import ROOT
from support.ranks import join_group

EXAMPLE = ROOT / "examples/new_device"
ENVIRONMENT = {"ACME_CARDS": "4,5", "DS_ACCEL_DEVICE": "acme"}


def install(folder, more_source=""):
    """Returns what to put on the path. torch cannot forget a device, so use it in a new process."""
    site = Site(folder / "acme-site")
    site.install("acme", (EXAMPLE / "ds_accel_acme.py").read_text() + more_source)
    shutil.copytree(EXAMPLE / "torch_acme", site.path / "torch_acme")
    return str(site.path)


def enter(path, rank=None):
    """In a rank that has no process group yet."""
    sys.path.insert(0, path)
    os.environ.update(ENVIRONMENT)
    accelerator = import_module("ds_accel").get_accelerator()
    if rank is not None:
        join_group(rank, accelerator.communication_backend_name())
    return accelerator
