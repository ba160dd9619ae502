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

# Variants with an extension for dot products of bytes
DOT_VARIANTS = {"x86_64": ("avx2-vnni", "avx512-vnni"), "aarch64": ("neon-dot",)}.get(
    platform.machine(), ()
)
OPS = (
    *("adam", "bare_adam", "lean_adamw", "packbits", "unpackbits", "compress_signs"),
    *("average_signs", "linear", "layer_norm", "add_layer_norm", "bias_gelu", "add_rms_norm"),
    *("rms_norm_backward", "gated_activation", "gated_backward", "rotate_heads"),
    *("cross_entropy_forward", "cross_entropy_backward", "rotate_and_store", "paged_attention"),
    *("attention_forward", "attention_backward", "top_k_routing", "gated_experts", "sigmoid_gate"),
    *("causal_conv", "causal_conv_backward", "gated_delta_rule", "gated_delta_rule_backward"),
    *("varlen_attention_forward", "varlen_attention_backward"),
)
_INTEGER_OPS = {  # with their formats and variants
    "int8_matmul": ((None,), VARIANTS + DOT_VARIANTS),
    "quantize": (("int8", "int4"), VARIANTS),
    "embedding": (("int8",), VARIANTS),
    **dict.fromkeys(
        ("linear", "add_linear", "linear_backward", "gated_experts"),
        (("int8", "int4"), VARIANTS + DOT_VARIANTS),
    ),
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
    plain = dict.fromkeys(OPS, ((None,), VARIANTS))
    return [
        KernelOffer(
            op=op,
            format=format,
            name=f"cpu-{variant}",
            device_type="cpu",
            priority=40 + rank,
            probe=partial(_call, "_library", "probe_variant", variant),
            accepts=Request.only_common_floats,
            load=partial(_call, "_kernels.binding", "load", op, format, variant),
        )
        for op, (formats, variants) in (*plain.items(), *_INTEGER_OPS.items())
        for format in formats
        for rank, variant in enumerate(variants)
    ]


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(f"ds_cpu.{module}"), function)(*arguments)
