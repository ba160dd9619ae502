"""The entry module: what this plugin offers."""

from __future__ import annotations

import ctypes
import os
from importlib.util import find_spec

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl

_ROWWISE_OPS = (
    *("layer_norm", "add_layer_norm", "bias_gelu", "add_rms_norm", "rms_norm_backward"),
    *("gated_activation", "gated_backward", "rotate_heads", "packbits", "unpackbits"),
    *("cross_entropy_forward", "cross_entropy_backward", "bare_adam", "sigmoid_gate"),
)
_RECURRENT_OPS = (
    *("causal_conv", "causal_conv_backward", "gated_delta_rule", "gated_delta_rule_backward"),
)
_ATTENTION_OPS = (
    *("rotate_and_store", "paged_attention"),
    *("varlen_attention_forward", "varlen_attention_backward"),
)
_KERNELS = {
    "adam": "ds_cuda._adam:TritonAdam",
    "lean_adamw": "ds_cuda._adam:TritonLeanAdamW",
    **{op: f"ds_cuda._rowwise:{op}" for op in _ROWWISE_OPS},
    **{op: f"ds_cuda._recurrent:{op}" for op in _RECURRENT_OPS},
    **{op: f"ds_cuda._attention:{op}" for op in _ATTENTION_OPS},
    "top_k_routing": "ds_cuda._experts:top_k_routing",
    "gated_experts": "ds_cuda._experts:gated_experts",
}
_QUANTIZED_KERNELS = {
    (op, format): f"ds_cuda._quantized:{op}"
    for op in ("linear", "add_linear", "linear_backward", "gated_experts")
    for format in ("int8", "int4")
}
_DRIVER_FILE, _DRIVER_LIBRARY = "/dev/nvidiactl", "libcuda.so.1"


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    load = "ds_cuda._accelerator:CudaAccelerator"
    return [DeviceOffer(name="cuda", device_type="cuda", priority=80, probe=_probe, load=load)]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    plain: dict[tuple[str, str | None], str] = {(op, None): load for op, load in _KERNELS.items()}
    return [
        KernelOffer(
            op=op,
            format=format,
            name="cuda-triton",
            device_type="cuda",
            probe=_probe_triton,
            accepts=_accepts,
            load=load,
        )
        for (op, format), load in (*plain.items(), *_QUANTIZED_KERNELS.items())
    ]


def _probe() -> Probe:
    import torch

    # Counting goes through NVML. is_available() would spoil a later fork.
    count = torch.cuda.device_count()
    if count:
        fault = _driver_fault(torch.version.cuda) if torch.version.cuda else None
        return Probe.broken(fault) if fault else Probe.ready(f"{count} visible")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return Probe.absent(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU")
    if torch.version.cuda or torch.version.hip:
        reason = "torch finds no GPU" + (f" in CUDA_VISIBLE_DEVICES={visible}" if visible else "")
    else:
        reason = f"torch {torch.__version__} was built without CUDA"
    if os.path.exists(_DRIVER_FILE):
        return Probe.broken(f"an NVIDIA driver is loaded, but {reason}")
    return Probe.absent(reason)


def _driver_fault(needed: str) -> str | None:
    """NVML counts GPUs under any driver. Asking for the version starts nothing."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return f"the NVIDIA driver's library does not load: {error}"
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major >= int(needed.partition(".")[0]):  # a major version's minor ones work together
        return None
    return f"the NVIDIA driver supports CUDA {major}.{minor}, but this torch needs {needed}"


def _probe_triton() -> Probe:
    return Probe.ready("Triton") if find_spec("triton") else Probe.absent("triton is not installed")


def _accepts(request: Request) -> str | None:
    import torch
    import triton

    # The interpreter would follow our pointer tables on the host, and a GPU on the device.
    if triton.knobs.runtime.interpret != (request.device.type == "cpu"):
        return "TRITON_INTERPRET=1 must be set for host tensors, and only for them"
    if torch.bfloat16 in request.dtypes and request.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(request.device)
        if major < 8:
            return f"bf16 needs compute capability 8.0, and this GPU has {major}.{minor}"
    return request.only_common_floats()
