"""The entry module. With these two kernels, `ds-accel finetune` fuses its loss on Acme."""

from ds_accel import KernelOffer, hookimpl


@hookimpl
def ds_ops() -> list[KernelOffer]:
    return [
        KernelOffer(op=op, name="acme", device_type="acme", load=f"acme_loss:{op}")
        for op in ("cross_entropy_forward", "cross_entropy_backward")
    ]
