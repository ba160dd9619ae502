"""The entry module: what this plugin offers."""

from __future__ import annotations

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl
from ds_xpu import _counting, _toolchain

_KERNELS = {
    "adam": "ds_xpu._kernels:SyclAdam",
    "packbits": "ds_xpu._kernels:packbits",
    "unpackbits": "ds_xpu._kernels:unpackbits",
}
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
            name="xpu-sycl",
            device_type="xpu",
            probe=_probe_sycl,
            accepts=_accepts,
            load=load,
        )
        for op, load in _KERNELS.items()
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


def _probe() -> Probe:
    import torch

    if not torch.version.xpu:
        return Probe.absent(f"torch {torch.__version__} was built without XPU")
    count = torch.xpu.device_count() if torch.xpu.is_initialized() else _counting.in_a_child()
    if count is None:
        return Probe.broken("Intel's GPU runtime fails or hangs when it counts its devices")
    return Probe.ready(f"{count} visible") if count else Probe.absent("torch finds no Intel GPU")


def _probe_sycl() -> Probe:
    device = _probe()
    if device.state != "ready":
        return device
    obstacle = _toolchain.obstacle()
    return Probe.broken(obstacle) if obstacle else Probe.ready("SYCL")


def _accepts(request: Request) -> str | None:
    # Some SYCL devices would take a host pointer without complaint.
    if request.device.type != _DEVICE_TYPE:
        return f"it takes {_DEVICE_TYPE} tensors, not {request.device.type} ones"
    return request.only_common_floats()
