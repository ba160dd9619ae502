"""The entry module. It imports no torch."""

from ds_accel import KernelOffer, OpOffer, hookimpl


@hookimpl
def ds_contracts() -> list[OpOffer]:
    return [OpOffer(name="soft_cap", load="soft_cap:soft_cap")]


@hookimpl
def ds_ops() -> list[KernelOffer]:
    return [KernelOffer(op="soft_cap", name="numpy", device_type="cpu", load="soft_cap:kernel")]
