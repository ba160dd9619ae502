"""Cross-entropy over one slice of the vocabulary at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Scalar
from ds_models.ops import wide


def capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits / softcap).tanh() * softcap if softcap else logits


def _is_label(logits: Tensor, labels: Tensor, first: int) -> Tensor:
    return labels[:, None] - first == torch.arange(logits.shape[1], device=logits.device)


def _cross_entropy_forward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, chosen: Tensor
) -> None:
    """Add one slice of the vocabulary, starting at class `first`, to each row's log-sum-exp.

    The running log-sum-exps are in `log_sums`, which starts as minus infinity. Where a row's
    label is in the slice, `chosen` gets its logit. After the last slice, the losses are
    `log_sums - chosen`. Unless `softcap` is 0, a logit counts as `tanh(logit / softcap) * softcap`.
    """
    values, is_label = capped(wide(logits), softcap), _is_label(logits, labels, first)
    log_sums.copy_(log_sums.logaddexp(values.logsumexp(1)))
    chosen.copy_(values.where(is_label, 0).sum(1).where(is_label.any(1), chosen))


def _cross_entropy_backward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, grads: Tensor
) -> None:
    """Replace a slice of the logits with its gradient.

    `log_sums` covers all the classes, and `grads` has the gradient of each row's loss.
    """
    values = capped(wide(logits), softcap)
    slopes = (values - log_sums[:, None]).exp() - _is_label(logits, labels, first).int()
    if softcap:
        slopes *= 1 - (values / softcap).square()
    logits.copy_(slopes * grads[:, None])


_SLICE: dict[str, Input | Scalar]
_SLICE = {"labels": Input("rows", torch.int64), "first": Scalar(int), "softcap": Scalar(float)}
_VALID_CAP = {"softcap >= 0": "softcap must not be negative, and is {softcap}"}

CROSS_ENTROPY_FORWARD = Op(
    "cross_entropy_forward",
    _cross_entropy_forward,
    {
        "logits": Input("rows, columns"),
        **_SLICE,
        **dict.fromkeys(("log_sums", "chosen"), InPlace("rows", torch.float32)),
    },
    requires=_VALID_CAP,
    cases="ds_models.ops.cases.training:CROSS_ENTROPY_FORWARD",
)
CROSS_ENTROPY_BACKWARD = Op(
    "cross_entropy_backward",
    _cross_entropy_backward,
    {
        "logits": InPlace("rows, columns"),
        **_SLICE,
        **dict.fromkeys(("log_sums", "grads"), Input("rows", torch.float32)),
    },
    requires=_VALID_CAP,
    cases="ds_models.ops.cases.training:CROSS_ENTROPY_BACKWARD",
)
