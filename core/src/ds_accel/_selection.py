"""Choosing and opening a device."""

from __future__ import annotations

import functools
import os
import warnings
from typing import TYPE_CHECKING

from ds_accel._discovery import registry
from ds_accel._foreign import PLUGIN_FAULTS, describe, load, run_probe
from ds_accel.errors import DeviceError, PluginWarning
from ds_accel.offers import DeviceOffer, Probe

if TYPE_CHECKING:
    from ds_accel.accelerator import Accelerator

DEVICE_VARIABLE = "DS_ACCEL_DEVICE"
INDEX_VARIABLE = "DS_ACCEL_DEVICE_INDEX"

_PLAIN_HOST = DeviceOffer(
    name="cpu",
    device_type="cpu",
    priority=0,
    probe=lambda: Probe.ready("the core's plain host; ds-accel-cpu adds native kernels"),
    load="ds_accel.host:HostAccelerator",
)


def get_accelerator(name: str | None = None) -> Accelerator:
    """The device named here or in `DS_ACCEL_DEVICE`, or else the best one that is ready.

    A named device works or raises `DeviceError`. So does hardware that is present but broken.
    """
    if name is None:
        name = os.environ.get(DEVICE_VARIABLE) or _best_name()
    return _open(name)


def device_offers() -> list[tuple[str, DeviceOffer]]:
    """Each offer with its owner's name, best first."""
    offers = [(plugin.name, offer) for plugin in registry().active for offer in plugin.devices]
    if all(offer.name != _PLAIN_HOST.name for _, offer in offers):
        offers.append(("core", _PLAIN_HOST))
    return sorted(offers, key=lambda owned: (-owned[1].priority, owned[1].name))


def offer_named(name: str) -> DeviceOffer:
    offers = {offer.name: offer for _, offer in device_offers()}
    if name not in offers:
        installed = f"no device is named {name!r}; installed: {', '.join(sorted(offers))}"
        raise DeviceError("; ".join([installed, *registry().exclusions()]))
    return offers[name]


def choose(name: str | None) -> DeviceOffer:
    if name is not None:
        named = offer_named(name)
        probe = run_probe(named.probe)
        if probe.state != "ready":
            raise DeviceError(f"device {name!r} is {probe.state}: {probe.reason}")
        return named
    absent = []
    for _, offer in device_offers():
        probe = run_probe(offer.probe)
        if probe.state == "ready":
            return offer
        if probe.state == "broken":
            raise DeviceError(
                f"device {offer.name!r} is broken: {probe.reason}. "
                f"Mend it, or name another device in {DEVICE_VARIABLE}"
            )
        absent.append(f"{offer.name}: {probe.reason}")
    raise DeviceError(f"no device is ready ({'; '.join(absent)})")


def unclaimed_device_notice() -> str | None:
    """A sentence about hardware that torch sees and no plugin drives."""
    import torch

    built_for = torch.accelerator.current_accelerator()
    if built_for is None or any(o.device_type == built_for.type for _, o in device_offers()):
        return None
    try:
        # Unlike is_available(), counting leaves a later fork usable.
        if torch.get_device_module(built_for.type).device_count() == 0:
            return None
    except Exception:
        return None
    return (
        f"torch sees a {built_for.type} device that no plugin claims; "
        f"install ds-accel-{built_for.type} or the vendor's plugin to use it"
    )


@functools.cache
def _best_name() -> str:
    name = choose(None).name
    for notice in [*registry().exclusions(), unclaimed_device_notice()]:
        if notice:
            warnings.warn(notice, PluginWarning, stacklevel=3)
    return name


@functools.cache
def _open(name: str) -> Accelerator:
    from ds_accel.accelerator import Accelerator

    offer = choose(name)
    try:
        accelerator = load(offer.load)(offer.name, offer.device_type)
    except PLUGIN_FAULTS as error:
        raise DeviceError(f"device {name!r} failed to open: {describe(error)}") from error
    if not isinstance(accelerator, Accelerator):
        raise DeviceError(f"device {name!r} opened as {accelerator!r}, not an Accelerator")
    if accelerator.device_type != "cpu" and (index := _own_index(accelerator)) is not None:
        accelerator.lazy_call(lambda: accelerator.set_device(index))
    return accelerator


def _own_index(accelerator: Accelerator) -> int | None:
    """The device that a launcher has given this process."""
    if index := os.environ.get(INDEX_VARIABLE):
        count = accelerator.device_count()
        if not index.isdecimal() or int(index) >= count:
            raise DeviceError(
                f"{INDEX_VARIABLE}={index} is out of range: {accelerator.name} has {count}"
            )
        return int(index)
    # torchrun says only this. Some schedulers show each rank one device, whatever its number.
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdecimal() or not 0 < int(rank) < accelerator.device_count():
        return None
    has_started = getattr(accelerator.module, "is_initialized", bool)()
    has_chosen = has_started and accelerator.current_device() != 0
    return None if has_chosen else int(rank)


@functools.cache
def accelerator_of(device_type: str) -> Accelerator | None:
    """The best one that drives such devices, whether or not it is the selected one."""
    for _, offer in device_offers():
        if offer.device_type == device_type and run_probe(offer.probe).state == "ready":
            return _open(offer.name)
    return None
