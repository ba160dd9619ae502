"""The six hooks. Each runs once and returns objects; no hot call enters pluggy.

A plugin is a module named in the entry-point group `ds_accel.plugins.v1`. It implements the hooks
that it needs, marked with `ds_accel.hookimpl`, and imports neither torch nor a vendor library.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ds_accel.accelerator import Accelerator
    from ds_accel.backpressure import ThrottleStrategy
    from ds_accel.offers import Command, DeviceOffer, KernelOffer, OpOffer
    from ds_accel.timing import TimerStrategy

API_MAJOR = 1

hookimpl = pluggy.HookimplMarker("ds_accel")
_hookspec = pluggy.HookspecMarker("ds_accel")


@_hookspec
def ds_devices() -> Iterable[DeviceOffer] | None:
    """Offer devices. Asked of every plugin."""


@_hookspec
def ds_contracts() -> Iterable[OpOffer] | None:
    """Declare ops, for which any plugin may then offer kernels. Asked of every plugin."""


@_hookspec
def ds_ops() -> Iterable[KernelOffer] | None:
    """Offer kernels, for the plugin's own device or anyone else's. Asked of every plugin."""


@_hookspec(firstresult=True)
def ds_timer(accelerator: Accelerator) -> TimerStrategy | None:
    """Say how to time the device. None takes the default that follows from `use_host_timers()`.

    Asked of the device's owner. Any plugin may wrap the answer with `hookimpl(wrapper=True)`.
    """


@_hookspec(firstresult=True)
def ds_backpressure(accelerator: Accelerator) -> ThrottleStrategy | None:
    """Say how to bound queued work. None follows `handles_memory_backpressure()`.

    Asked of the device's owner. Any plugin may wrap the answer with `hookimpl(wrapper=True)`.
    """


@_hookspec
def ds_commands() -> Iterable[Command] | None:
    """Offer `ds-accel` subcommands. Asked of every plugin."""
