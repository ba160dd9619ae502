"""The declarations of the ops that language models are trained and served with."""

from __future__ import annotations

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """In float32, or in float64 when a reference serves as the oracle."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
