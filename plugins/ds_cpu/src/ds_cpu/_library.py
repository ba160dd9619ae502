"""Loading the native library and choosing its variant."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from ds_accel import ConfigurationError, DeviceError, Probe
from ds_cpu_plugin import VARIANTS

ABI = 13
VARIANT_VARIABLE = "DS_CPU_ISA"

PATH = Path(__file__).with_name("libds_cpu.so")


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise DeviceError(f"reinstall ds-accel-cpu: its library does not load ({error})") from None
    if loaded.ds_abi() != ABI:
        raise DeviceError(
            f"reinstall ds-accel-cpu: its library has ABI {loaded.ds_abi()}, not {ABI}"
        )
    return loaded


def runnable_variants() -> list[str]:
    return [variant for variant in VARIANTS if library().ds_can_run(variant.encode())]


def forced_variant() -> str | None:
    forced = os.environ.get(VARIANT_VARIABLE) or None
    if forced is not None and forced not in runnable_variants():
        raise ConfigurationError(
            f"{VARIANT_VARIABLE}={forced}, but this processor runs only "
            f"{', '.join(runnable_variants())}"
        )
    return forced


def best_variant() -> str:
    return forced_variant() or runnable_variants()[-1]


def probe_device() -> Probe:
    return Probe.ready(f"native kernels for {best_variant()}")


def probe_variant(variant: str) -> Probe:
    """It may name an extension too, as "avx512-vnni" does."""
    forced = forced_variant()
    # Whoever forces AVX2 means the processors that have nothing newer.
    if forced and (forced != variant.partition("-")[0] or variant == "avx2-vnni"):
        return Probe.absent(f"{VARIANT_VARIABLE}={forced} is set")
    if not library().ds_can_run(variant.encode()):
        return Probe.absent(f"this processor lacks {variant}")
    return Probe.ready("native")
