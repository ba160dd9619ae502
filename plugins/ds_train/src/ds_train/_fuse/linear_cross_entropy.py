"""The head and its cross-entropy, a slice of the vocabulary at a time.

Backward computes each slice's logits again, unless they are all smaller than the head. It needs no
float32 sum as large as the head, since each slice of its gradient is complete after one product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

import ds_accel
from ds_models.ops.cross_entropy import CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_FORWARD
from ds_train._fuse.tracing import first_order, traceable

_FEWEST_CLASSES = 1024


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    budget = ds_accel.get_accelerator().tile_elements()
    size = max(1, budget // max(1, len(hidden)) // _FEWEST_CLASSES) * _FEWEST_CLASSES
    for first in range(0, len(weight), size):
        yield first, weight[first : first + size].to(hidden.dtype)


def kept_rows(counts: Tensor) -> Tensor:
    """The places where a mask on the host is true, and as many others as fill their bucket."""
    count = int(counts.sum())
    # Each length would otherwise come with every smaller bucket.
    size = ds_accel.get_accelerator().bucket(max(count, len(counts) // 4), count)
    if size > count:
        counts = counts | ((~counts).cumsum(0) <= size - count)
    return counts.nonzero().flatten()


def _counted(hidden: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows that only fill the bucket are zeros, since what is ignored need not be finite."""
    counts = (labels != ignored).cpu()
    kept = kept_rows(counts)
    rows = kept.to(labels.device)
    x, targets = hidden if len(rows) == len(hidden) else hidden[rows], labels[rows]
    if not counts[kept].all():
        is_real = targets != ignored
        x, targets = x.where(is_real[:, None], 0), targets.where(is_real, 0)
    return rows, x, targets


def _per_row(labels: Tensor) -> Tensor:
    return labels.new_zeros(labels.shape, dtype=torch.float32)


def _forward(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignored: int,
    softcap: float,
    watch: Callable[[int, Tensor], object] = lambda first, logits: None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, which is 0 where it is ignored, and log-sum-exp; and the rows that it kept.

    `watch` sees each slice of those rows' logits.
    """
    rows, x, targets = _counted(hidden, labels, ignored)
    if (is_wrong := (targets < 0) | (targets >= len(weight))).any():
        wrong = int(targets[is_wrong][0])
        raise IndexError(
            f"the label {wrong} is neither one of the {len(weight)} classes nor {ignored}"
        )
    log_sums, chosen = _per_row(targets).fill_(-math.inf), _per_row(targets)
    with torch.autocast(x.device.type, enabled=False):
        for first, part in _slices(x, weight):
            watch(first, logits := x @ part.T)
            CROSS_ENTROPY_FORWARD(logits, targets, first, softcap, log_sums, chosen)
    losses = _per_row(labels).index_copy_(0, rows, log_sums - chosen).where(labels != ignored, 0)
    return losses, _per_row(labels).index_copy_(0, rows, log_sums), rows


@traceable(
    lambda hidden, weight, labels, *_: (_per_row(labels), _per_row(labels)), reads_values=True
)
def _losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignored: int, softcap: float
) -> tuple[Tensor, Tensor]:
    return _forward(hidden, weight, labels, ignored, softcap)[:2]


def losses_and_hits(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignored: int, softcap: float
) -> tuple[Tensor, Tensor]:
    """For evaluation: each row's loss, and 1 where its label has the highest logit."""
    tops, classes = [], []

    def watch(first: int, logits: Tensor) -> None:
        top, column = logits.max(1)
        tops.append(top)
        classes.append(column + first)

    losses, _, rows = _forward(hidden, weight, labels, ignored, softcap, watch)
    predicted = torch.stack(classes, 1).gather(1, torch.stack(tops, 1).argmax(1, keepdim=True))
    hits = _per_row(labels).index_copy_(0, rows, (predicted[:, 0] == labels[rows]).float())
    return losses, hits.where(labels != ignored, 0)


def _gradient_shapes(grads: Tensor, hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape if rest[-1] else 0)


def _backward(
    kept: dict[int, Tensor],
    grads: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    ignored: int,
    softcap: float,
    is_trained: bool,
) -> tuple[Tensor, Tensor]:
    rows, x, targets = _counted(hidden, labels, ignored)
    log_sums, grads = log_sums[rows], grads.where(labels != ignored, 0)[rows]
    grad_x = x.new_zeros(x.shape, dtype=torch.float32)
    grad_weight = weight.new_empty(weight.shape if is_trained else 0)
    with torch.autocast(x.device.type, enabled=False):
        for first, part in _slices(x, weight):
            slopes = kept.pop(first) if first in kept else x @ part.T
            CROSS_ENTROPY_BACKWARD(slopes, targets, first, softcap, log_sums, grads)
            grad_x += slopes @ part
            if is_trained:
                grad_weight[first : first + len(part)] = slopes.T @ x
    return hidden.new_zeros(hidden.shape).index_copy_(0, rows, grad_x.to(x.dtype)), grad_weight


@traceable(_gradient_shapes, reads_values=True)
def _losses_backward(
    grads: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    ignored: int,
    softcap: float,
    is_trained: bool,
) -> tuple[Tensor, Tensor]:
    return _backward({}, grads, hidden, weight, labels, log_sums, ignored, softcap, is_trained)


class LinearCrossEntropy(Function):
    """Each row's loss. The products are in the dtype of `hidden`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, ignored: int, softcap: float
    ) -> Tensor:
        if torch.compiler.is_compiling():
            losses, log_sums = _losses(hidden, weight, labels, ignored, softcap)
        else:
            ctx.kept = {}

            def keep(first: int, logits: Tensor) -> None:
                if len(logits) <= weight.shape[1]:
                    ctx.kept[first] = logits

            losses, log_sums, _ = _forward(hidden, weight, labels, ignored, softcap, keep)
        ctx.save_for_backward(hidden, weight, labels, log_sums)
        ctx.ignored, ctx.softcap = ignored, softcap
        return losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grads: Tensor) -> Any:
        hidden, weight, labels, log_sums = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[1]
        is_eager = hasattr(ctx, "kept")
        grad_hidden, grad_weight = (partial(_backward, ctx.kept) if is_eager else _losses_backward)(
            grads, hidden, weight, labels, log_sums, ctx.ignored, ctx.softcap, is_trained
        )
        return grad_hidden, grad_weight if is_trained else None, None, None, None
