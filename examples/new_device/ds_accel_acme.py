"""A complete device plugin. Acme's "cards" are the host, so that it runs anywhere."""

import os

from ds_accel import DeviceOffer, Probe, hookimpl


def probe() -> Probe:
    if not os.environ.get("ACME_CARDS"):
        return Probe.absent("ACME_CARDS lists no card")
    return Probe.ready(f"cards {os.environ['ACME_CARDS']}")


def load() -> type:
    # Imported late, since it needs torch. For a device with its own torch module, such as
    # torch.cuda, subclass ds_accel.Accelerator instead.
    from ds_accel.host import HostAccelerator

    class Acme(HostAccelerator):
        def visible_devices_envs(self) -> list[str]:
            return ["ACME_CARDS"]

        def default_compile_backend(self) -> str:
            return "eager"

    return Acme


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    return [DeviceOffer(name="acme", device_type="cpu", priority=90, probe=probe, load=load)]
