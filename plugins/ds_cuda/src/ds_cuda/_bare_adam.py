"""The Triton `bare_adam`."""

from __future__ import annotations

from torch import Tensor

from ds_accel.ops import AdamScalars
from ds_cuda._kernels import bare_adam as kernels
from ds_cuda._launch import DTYPE_CODES, on_device, stored

BLOCK = 1024


def bare_adam(
    param: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    copy: Tensor | None,
    scalars: AdamScalars,
    undo: bool,
) -> None:
    tensors = map(stored, (param, grad, first, second, param if copy is None else copy))
    with on_device(param.device):
        kernels.bare_adam[(-(-len(param) // BLOCK),)](
            *tensors,
            len(param),
            *map(float, scalars),
            DTYPE=DTYPE_CODES[param.dtype],
            STATE=DTYPE_CODES[first.dtype],
            COPY=copy is not None,
            UNDO=undo,
            BLOCK=BLOCK,
        )
