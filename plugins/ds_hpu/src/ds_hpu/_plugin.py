"""The entry module: what this plugin offers."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl

_DRIVER_FOLDER = Path("/sys/bus/pci/drivers/habanalabs")


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    load = "ds_hpu._accelerator:HpuAccelerator"
    return [DeviceOffer(name="hpu", device_type="hpu", priority=70, probe=_probe, load=load)]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    return [
        KernelOffer(
            op="adam",
            name="hpu-adamw",
            device_type="hpu",
            probe=_probe,
            accepts=Request.only_common_floats,
            load="ds_hpu._adam:HpuAdam",
        )
    ]


def _probe() -> Probe:
    # Importing the bridge edits the environment, so it is first only looked for.
    if find_spec("habana_frameworks") is None:
        if any(_DRIVER_FOLDER.glob("*:*")):
            return Probe.broken("a Gaudi card is present, but habana_frameworks is not installed")
        return Probe.absent("habana_frameworks is not installed")
    hpu = import_module("habana_frameworks.torch.hpu")
    count = hpu.device_count() if hpu.is_available() else 0
    return Probe.ready(f"{count} visible") if count else Probe.absent("the bridge finds no Gaudi")
