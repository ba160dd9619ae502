"""Tensors with guard elements on both sides, to catch a kernel that writes out of bounds."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.conformance._results import require

_WIDTH = 128
_VALUE = 93


class Guards:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[tuple[Tensor, Tensor]] = []

    def around(self, values: Tensor, offset: int = 0, stride: int = 1) -> Tensor:
        """A flat copy on the device, `offset` elements off alignment. Gaps are guarded too."""
        inside = slice(_WIDTH + offset, _WIDTH + offset + stride * len(values), stride)
        buffer = torch.full((inside.stop + _WIDTH,), _VALUE, dtype=values.dtype, device="cpu")
        outside = torch.ones_like(buffer, dtype=torch.bool)
        buffer[inside], outside[inside] = values, False
        self._buffers.append((buffer.to(self._device), outside))
        return self._buffers[-1][0][inside]

    def shaped(self, *tensors: Tensor) -> list[Tensor]:
        """Contiguous copies on the device."""
        return [self.around(tensor.flatten()).view(tensor.shape) for tensor in tensors]

    def check(self) -> None:
        for buffer, outside in self._buffers:
            require(
                (buffer.cpu()[outside] == torch.tensor(_VALUE).to(buffer.dtype)).all(),
                "it wrote outside a tensor",
            )
