"""The Triton `packbits` and `unpackbits`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ds_cuda._kernels import bits as kernels
from ds_cuda._launch import DTYPE_CODES, on_device, stored

BYTES_PER_PROGRAM = 512


def packbits(values: Tensor, bits: Tensor) -> None:
    _run(kernels.packbits, values, bits)


def unpackbits(bits: Tensor, values: Tensor) -> None:
    _run(kernels.unpackbits, values, bits)


def _run(kernel: Any, values: Tensor, bits: Tensor) -> None:
    with on_device(values.device):
        kernel[(-(-len(bits) // BYTES_PER_PROGRAM),)](
            stored(values),
            bits,
            len(values),
            DTYPE=DTYPE_CODES[values.dtype],
            BYTES=BYTES_PER_PROGRAM,
        )
