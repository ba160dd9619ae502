"""An embedding that is tied to the head adds its few rows to the head's gradient.

torch would first make a second gradient of the whole table, which is nearly all zeros. So the head
takes its weight from the lookup, and its gradient comes back through there.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ds_models import stock
from ds_train._fuse.stock import FusedMethod, suits_kernels

_pass = threading.local()


@contextlib.contextmanager
def tying() -> Iterator[None]:
    """Around a pass whose head calls `tied`."""
    if torch.compiler.is_compiling():
        yield
        return
    _pass.weights = {}
    try:
        yield
    finally:
        _pass.weights = None


def tied(weight: Tensor) -> Tensor:
    """It must go to one function, whose gradient for it is a tensor of its own."""
    weights = None if torch.compiler.is_compiling() else getattr(_pass, "weights", None)
    return weights.pop(weight, weight) if weights else weight


class FusedEmbedding(FusedMethod):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_pass, "weights", None) is None:
            return None
        if not stock.is_lookup(module) or module.sparse or module.scale_grad_by_freq:
            return None
        (ids,), weight = (*args, *kwargs.values()), module.weight
        if not (suits_kernels(weight) and weight.requires_grad and torch.is_grad_enabled()):
            return None
        rows, _pass.weights[weight] = _Lookup.apply(weight, ids, module.padding_idx)  # type: ignore[no-untyped-call]
        factor = getattr(module, "embed_scale", None)  # Gemma's
        return rows if factor is None else rows * factor.to(weight.dtype)


class _Lookup(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Any:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.padding = weight.shape, -1 if padding is None else padding
        return torch.nn.functional.embedding(ids, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total: Tensor | None) -> Any:
        if grad is not None:
            # Repeated tokens are summed in float32 first.
            ids, places = ctx.saved_tensors[0].flatten().long().unique(return_inverse=True)
            sums = torch.ops.aten.embedding_dense_backward(
                grad.reshape(len(places), -1).float(), places, len(ids), -1, False
            )
            total = grad.new_zeros(ctx.shape) if total is None else total
            total[ids] += sums.masked_fill((ids == ctx.padding)[:, None], 0).to(total.dtype)
        return total, None, None
