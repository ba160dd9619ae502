"""The entry module: what this plugin offers."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl
from ds_cpu import _library

# Each module has `for_variant(variant)`, which gives the kernel.
_OP_MODULES = {"adam": "ds_cpu._adam"}


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    return [
        DeviceOffer(
            name="cpu",
            device_type="cpu",
            priority=10,
            probe=lambda: Probe.ready(f"native kernels for {_library.best_variant()}"),
            load="ds_cpu._accelerator:CpuAccelerator",
        )
    ]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    return [
        KernelOffer(
            op=op,
            name=f"cpu-{variant}",
            device_type="cpu",
            priority=40 + rank,
            probe=partial(_probe, variant),
            accepts=_accepts,
            load=partial(_load, module, variant),
        )
        for op, module in _OP_MODULES.items()
        for rank, variant in enumerate(_library.VARIANTS)
    ]


def _probe(variant: str) -> Probe:
    forced = _library.forced_variant()
    if forced not in (None, variant):
        return Probe.absent(f"{_library.VARIANT_VARIABLE}={forced} is set")
    if not _library.kernels(variant):
        return Probe.absent(f"this processor lacks {variant}")
    return Probe.ready("native")


def _accepts(request: Request) -> str | None:
    for dtype in request.dtypes:
        if str(dtype) not in _library.DTYPE_NAMES:
            return f"it has no {dtype} code"
    return None


def _load(module: str, variant: str) -> Any:
    return import_module(module).for_variant(variant)
