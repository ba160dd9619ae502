"""The `bare_adam` op: Adam for engines that keep their own master weights and step counts.

A kernel is a function `(param, grad, exp_avg, exp_avg_sq, copy, scalars, undo) -> None` of flat,
contiguous, non-empty tensors on one device. The gradient has the parameter's dtype; the moments
have that or float32. `copy` is None, or a bfloat16 tensor that receives the new parameter.
Arithmetic is float32, and each stored value is rounded once. Requests are (param, moment) dtypes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel._dispatch import Op
from ds_accel.ops._adam_contract import AdamConfig
from ds_accel.ops._layout import (
    FLOATS,
    check_disjoint,
    check_like,
    check_plain,
    check_writable,
    flat_views,
)


class BareAdamTensors(NamedTuple):
    """Parallel lists with one entry per parameter. All but `grads` are updated in place."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]


class AdamScalars(NamedTuple):
    """One step's numbers, worked out on the host. The reference shows their use."""

    grad_factor: float
    l2: float
    keep: float
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    step_size: float
    unbias2: float
    eps: float


BareAdamKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, AdamScalars, bool], None]


@torch.no_grad()
def bare_adam(
    tensors: BareAdamTensors,
    config: AdamConfig,
    step: int,
    *,
    bias_correction: bool = True,
    grad_factor: float = 1.0,
    bf16_copies: Sequence[Tensor] = (),
    undo: bool = False,
) -> None:
    """Take step number `step`, counted from 1, in place. Bad input raises before any change.

    With `undo`, reverse that step, to within rounding, given the same gradients.
    """
    if isinstance(step, bool) or not isinstance(step, int) or step < 1:
        raise ValueError(f"steps are counted from 1, not {step!r}")
    scalars = _scalars(config, step if bias_correction else math.inf, grad_factor)
    entries = _validated(tensors, bf16_copies)
    if undo and not (scalars.keep and all(grad.isfinite().all() for grad in tensors.grads)):
        cause = "a gradient is not finite" if scalars.keep else "lr * weight_decay is 1"
        raise ValueError(f"the step cannot be undone: {cause}, so the old values are lost")
    kernels = [BARE_ADAM.select(p.device, p.dtype, first.dtype)[1] for p, _, first, *_ in entries]
    for kernel, entry in zip(kernels, entries, strict=True):
        with flat_views(entry, read_only=[1]) as (param, grad, first, second, *copy):
            kernel(param, grad, first, second, copy[0] if copy else None, scalars, undo)


def _scalars(config: AdamConfig, step: float, grad_factor: float) -> AdamScalars:
    lr, beta1, beta2 = float(config.lr), config.beta1, config.beta2
    return AdamScalars(
        *(config.sign * grad_factor, config.l2, 1 - lr * config.decay),
        *(beta1, 1 - beta1, beta2, 1 - beta2),
        *(lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step), config.eps),
    )


def _validated(tensors: BareAdamTensors, copies: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    columns = {**tensors._asdict(), **({"bf16_copies": copies} if copies else {})}
    for name, column in columns.items():
        if len(column) != len(tensors.params):
            raise ValueError(f"there are {len(tensors.params)} params but {len(column)} {name}")
    entries, written = list(zip(*columns.values(), strict=True)), []
    for index, (param, grad, first, second, *copy) in enumerate(entries):
        what = f"parameter {index}"
        check_plain(param, what)
        if param.dtype not in FLOATS:
            raise TypeError(f"{what} is {param.dtype}, not float32, bfloat16 or float16")
        like = param.shape, param.device
        check_like(grad, f"the gradient of {what}", *like, (param.dtype,))
        check_like(first, f"the exp_avg of {what}", *like, (torch.float32, param.dtype))
        check_like(second, f"the exp_avg_sq of {what}", *like, (first.dtype,))
        written += [(param, what), (first, f"the exp_avg of {what}")]
        written += [(second, f"the exp_avg_sq of {what}")]
        for tensor in copy:
            check_like(tensor, f"the copy of {what}", *like, (torch.bfloat16,))
            written += [(tensor, f"the copy of {what}")]
    for tensor, what in written:
        check_writable(tensor, what)
    check_disjoint(written)
    return [entry for entry in entries if entry[0].numel()]


def _reference(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    s: AdamScalars,
    undo: bool,
) -> None:
    weight, first, second = param.float(), exp_avg.float(), exp_avg_sq.float()
    if undo:
        weight = (weight + first * s.step_size / (second.sqrt() * s.unbias2 + s.eps)) / s.keep
    slope = grad.float() * s.grad_factor
    if s.l2:
        slope += weight * s.l2
    if undo:  # a beta of 0 has forgotten the old moment, and the next step will not ask for it
        first = (first - slope * s.rest1) / (s.beta1 or 1)
        second = ((second - slope * s.rest2 * slope) / (s.beta2 or 1)).clamp_(min=0)
    else:
        first = first * s.beta1 + slope * s.rest1
        second = second * s.beta2 + slope * s.rest2 * slope
        weight = weight * s.keep - first * s.step_size / (second.sqrt() * s.unbias2 + s.eps)
    for target, values in ((param, weight), (exp_avg, first), (exp_avg_sq, second), (copy, weight)):
        if target is not None:
            target.copy_(values)


BARE_ADAM: Op[BareAdamKernel] = Op("bare_adam", _reference, dtype_count=2)
