"""The `linear` op. A kernel is `linear(x, weight, out)`, on matrices.

The reference is torch's product, which on most devices is already the vendor's best.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel._dispatch import Op
from ds_accel.ops._inference import Kernel, leading, operand, rows


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight of `[outputs, inputs]`. The op that follows adds the bias."""
    weight = leading(weight, "weight", 2)
    x = operand(x, "x", (*x.shape[:-1], weight.shape[1]), weight)
    out = x.new_empty(*x.shape[:-1], len(weight))
    if not (x.numel() and out.numel()):
        return out.zero_()
    LINEAR.select(x.device, x.dtype)[1](rows(x), weight, rows(out))
    return out


def _reference(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.t(), out=out)


LINEAR: Op[Kernel] = Op("linear", _reference, tuned_reference=True)
