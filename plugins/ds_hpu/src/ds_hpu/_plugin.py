"""The entry module: what this plugin offers."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ds_accel import DeviceOffer, KernelOffer, Probe, Request, hookimpl

_DRIVER_FOLDER = Path("/sys/bus/pci/drivers/habanalabs")
_FUSED = {  # by the module that has a function of the op's name
    "_rowwise": ("add_rms_norm", "rms_norm_backward", "rotate_heads", "rotate_and_store"),
    "_attention": ("attention_forward", "attention_backward"),
    "_paged_attention": ("paged_attention",),
    "_experts": ("gated_experts",),
}


@hookimpl
def ds_devices() -> list[DeviceOffer]:
    load = "ds_hpu._accelerator:HpuAccelerator"
    return [DeviceOffer(name="hpu", device_type="hpu", priority=70, probe=_probe, load=load)]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    offer = partial(KernelOffer, device_type="hpu", probe=_probe)
    floats = Request.only_common_floats
    return [
        offer(op="adam", name="hpu-adamw", accepts=floats, load="ds_hpu._adam:HpuAdam"),
        *(
            offer(
                op=op,
                name="hpu-fused",
                accepts=_no_float16 if module == "_attention" else floats,
                load=f"ds_hpu.{module}:{op}",
            )
            for module, ops in _FUSED.items()
            for op in ops
        ),
    ]


def _no_float16(request: Request) -> str | None:
    if "torch.float16" in map(str, request.dtypes):
        return "the bridge tests its attention only in float32 and bfloat16"
    return request.only_common_floats()


def _probe() -> Probe:
    # Importing the bridge edits the environment, so it is first only looked for.
    if find_spec("habana_frameworks") is None:
        if any(_DRIVER_FOLDER.glob("*:*")):
            return Probe.broken("a Gaudi card is present, but habana_frameworks is not installed")
        return Probe.absent("habana_frameworks is not installed")
    hpu = import_module("habana_frameworks.torch.hpu")
    count = hpu.device_count() if hpu.is_available() else 0
    return Probe.ready(f"{count} visible") if count else Probe.absent("the bridge finds no Gaudi")
