"""The entry module of ds-accel-cpu. It stands apart because `import ds_cpu` needs torch."""

from __future__ import annotations

import platform
from functools import partial
from importlib import import_module
from typing import Any

from ds_accel import DeviceOffer, KernelOffer, Request, hookimpl

VARIANTS = {  # slowest first
    "x86_64": ("baseline", "avx2", "avx512"),
    "aarch64": ("baseline", "neon"),
}.get(platform.machine(), ("baseline",))

_INFERENCE_OPS = (
    *("layer_norm", "add_layer_norm", "bias_gelu", "bias_residual"),
    *("split_qkv", "masked_softmax", "attend", "linear"),
)
# Each module has a function named after the op, which gives the kernel for a variant.
_OP_MODULES = {
    "adam": "_adam",
    "bare_adam": "_adam",
    "packbits": "_bits",
    "unpackbits": "_bits",
    "compress_signs": "_signs",
    "average_signs": "_signs",
    **dict.fromkeys(_INFERENCE_OPS, "_inference"),
}


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    return [
        DeviceOffer(
            name="cpu",
            device_type="cpu",
            priority=10,
            probe=partial(_call, "_library", "probe_device"),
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
            probe=partial(_call, "_library", "probe_variant", variant),
            accepts=Request.only_common_floats,
            load=partial(_call, module, op, variant),
        )
        for op, module in _OP_MODULES.items()
        for rank, variant in enumerate(VARIANTS)
    ]


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(f"ds_cpu.{module}"), function)(*arguments)
