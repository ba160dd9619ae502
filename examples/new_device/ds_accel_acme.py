"""A complete device plugin. `torch_acme` stands for the vendor's extension of torch."""

import os

from ds_accel import DeviceOffer, Probe, hookimpl


def probe() -> Probe:
    if not os.environ.get("ACME_CARDS"):
        return Probe.absent("ACME_CARDS lists no card")
    return Probe.ready(f"cards {os.environ['ACME_CARDS']}")


def load() -> type:
    import torch_acme  # noqa: F401  # it registers the device type; this needs torch, so it is late

    from ds_accel import Accelerator

    class Acme(Accelerator):
        def is_synchronized_device(self) -> bool:
            return True

        def visible_devices_envs(self) -> list[str]:
            return ["ACME_CARDS"]

        def default_compile_backend(self) -> str:
            return "eager"

    return Acme


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    return [DeviceOffer(name="acme", device_type="acme", priority=90, probe=probe, load=load)]
