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

# The ops that each module of ds_cpu._kernels serves
_KERNELS = {
    "adam": ["adam", "bare_adam", "lean_adamw"],
    "bits": ["packbits", "unpackbits"],
    "signs": ["compress_signs", "average_signs"],
    "rowwise": ["layer_norm", "add_layer_norm", "bias_gelu", "bias_residual"],
    "attention": ["split_qkv", "masked_softmax", "attend"],
    "linear": ["linear"],
    "rms_norm": ["add_rms_norm"],
    "grouped_attention": ["rotate_and_cache", "grouped_attention"],
    "gated_mlp": ["gated_activation", "top_k_routing", "gated_experts"],
    "training": [
        *("rms_norm_forward", "rms_norm_backward", "rotate_heads"),
        *("gated_forward", "gated_backward", "cross_entropy_forward", "cross_entropy_backward"),
    ],
    "training_attention": ["attention_forward", "attention_backward"],
}
# The best variant, with its extension for dot products of bytes
_DOT_VARIANTS = {"x86_64": ("avx512-vnni",), "aarch64": ("neon-dot",)}.get(platform.machine(), ())
# The ops of ds_cpu._kernels.quantized, with their formats and variants
_QUANTIZED_KERNELS = {
    "quantize": (("int8", "int4"), VARIANTS),
    "embedding": (("int8",), VARIANTS),
    "linear": (("int8", "int4"), VARIANTS + _DOT_VARIANTS),
    "gated_experts": (("int8", "int4"), VARIANTS + _DOT_VARIANTS),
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
    plain = [(module, op, None, VARIANTS) for module, ops in _KERNELS.items() for op in ops]
    quantized = [
        ("quantized", op, format, variants)
        for op, (formats, variants) in _QUANTIZED_KERNELS.items()
        for format in formats
    ]
    return [
        KernelOffer(
            op=op,
            format=format,
            name=f"cpu-{variant}",
            device_type="cpu",
            priority=40 + rank,
            probe=partial(_call, "_library", "probe_variant", variant),
            accepts=Request.only_common_floats,
            load=partial(_call, "_native", "load", module, op, variant),
        )
        for module, op, format, variants in (*plain, *quantized)
        for rank, variant in enumerate(variants)
    ]


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(f"ds_cpu.{module}"), function)(*arguments)
