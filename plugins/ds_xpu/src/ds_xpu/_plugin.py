"""The entry module: what this plugin offers."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl
from ds_xpu import _counting, _toolchain

_PLAIN_OPS = (
    *("adam", "lean_adamw", "bare_adam", "packbits", "unpackbits"),
    *("layer_norm", "add_layer_norm", "bias_gelu", "add_rms_norm", "rms_norm_backward"),
    *("gated_activation", "gated_backward", "sigmoid_gate", "rotate_heads", "rotate_and_store"),
    *("paged_attention", "varlen_attention_forward", "varlen_attention_backward"),
    *("cross_entropy_forward", "cross_entropy_backward", "top_k_routing", "gated_experts"),
    *("causal_conv", "causal_conv_backward", "gated_delta_rule", "gated_delta_rule_backward"),
)
_QUANTIZED_OPS = ("linear", "add_linear", "linear_backward", "gated_experts")
_FORMATS = {None: _PLAIN_OPS, "int8": _QUANTIZED_OPS, "int4": _QUANTIZED_OPS}
_DEVICE_TYPE = "xpu"


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    load = "ds_xpu._accelerator:XpuAccelerator"
    return [DeviceOffer(name="xpu", device_type="xpu", priority=60, probe=_probe, load=load)]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    ours = [
        KernelOffer(
            op=op,
            format=format,
            name="xpu-sycl",
            device_type="xpu",
            probe=partial(_probe_sycl, op),
            accepts=_accepts,
            load=partial(_load, op, format),
        )
        for format, ops in _FORMATS.items()
        for op in ops
    ]
    torchs = KernelOffer(
        op="adam",
        name="xpu-torch-fused",
        device_type="xpu",
        priority=20,
        probe=_probe,
        accepts=Request.only_common_floats,
        load="ds_xpu._torch_fused:TorchFusedAdam",
    )
    return [*ours, torchs]


def _load(op: str, format: str | None) -> Any:
    return import_module("ds_xpu._kernels").load(op, format)


def _probe() -> Probe:
    import torch

    if not torch.version.xpu:
        return Probe.absent(f"torch {torch.__version__} was built without XPU")
    count = torch.xpu.device_count() if torch.xpu.is_initialized() else _counting.in_a_child()
    if count is None:
        return Probe.broken("Intel's GPU runtime fails or hangs when it counts its devices")
    return Probe.ready(f"{count} visible") if count else Probe.absent("torch finds no Intel GPU")


def _probe_sycl(op: str) -> Probe:
    device = _probe()
    if device.state != "ready":
        return device
    obstacle = _toolchain.obstacle()
    if not obstacle:
        return Probe.ready("SYCL")
    # One warning is enough. With broken kernels, a model would be fused onto the slow references.
    return Probe.broken(obstacle) if op == "adam" else Probe.absent(obstacle)


def _accepts(request: Request) -> str | None:
    # Some SYCL devices would take a host pointer without complaint.
    if request.device.type != _DEVICE_TYPE:
        return f"it takes {_DEVICE_TYPE} tensors, not {request.device.type} ones"
    return request.only_common_floats()
