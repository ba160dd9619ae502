"""The ops of fused training. Each has a forward and a backward kernel, or one that does both."""

from __future__ import annotations

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """In float32, or in float64 when a reference serves as the oracle."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
