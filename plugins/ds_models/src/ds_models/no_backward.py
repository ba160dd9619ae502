"""Results of kernels that have no backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ds_accel import DsAccelError


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]  # boxed, or autograd would take it for an input and make it read-only

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> None:
        raise DsAccelError("an accelerated model is for inference only")


def without_backward(result: Tensor, sources: Iterable[Tensor | None]) -> Tensor:
    """Where the plain model would give gradients, asking for them raises."""
    source = next((s for s in sources if s is not None and s.requires_grad), None)
    if source is None or not torch.is_grad_enabled():
        return result
    guarded: Tensor = _NoBackward.apply(source, [result])  # type: ignore[no-untyped-call]
    return guarded
