"""The places in a flat buffer that sit an exchange out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Idle(NamedTuple):
    """Counted in a scale, these would shrink every other element's step."""

    spans: Sequence[range] = ()
    positions: Tensor | None = None  # sorted, and outside the spans

    def total(self) -> int:
        return sum(map(len, self.spans)) + (0 if self.positions is None else len(self.positions))

    def clear(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            for span in self.spans:
                tensor[span.start : span.stop].zero_()
            if self.positions is not None:
                tensor.index_fill_(0, self.positions, 0)

    def within(self, start: int, length: int) -> Idle:
        """Those in one chunk, counted from its start."""
        spans = [range(max(s.start - start, 0), min(s.stop - start, length)) for s in self.spans]
        positions = self.positions
        if positions is not None:
            ends = torch.searchsorted(positions, positions.new_tensor([start, start + length]))
            positions = positions[slice(*ends.tolist())] - start
        return Idle([span for span in spans if span], positions)
