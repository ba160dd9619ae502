"""A package with no device: one kernel that outranks the CPU plugin's, for float32 alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ds_accel import KernelOffer, Request, hookimpl

if TYPE_CHECKING:
    from torch import Tensor


def packbits(source: Tensor, out: Tensor) -> None:
    import numpy

    out.numpy()[:] = numpy.packbits(source.numpy() >= 0)


def accepts(request: Request) -> str | None:
    return None if str(request.dtypes[0]) == "torch.float32" else "it only takes float32"


@hookimpl
def ds_ops() -> list[KernelOffer]:
    return [
        KernelOffer(
            op="packbits",
            name="numpy",
            device_type="cpu",
            priority=90,
            accepts=accepts,
            load="numpy_bits:packbits",
        )
    ]
