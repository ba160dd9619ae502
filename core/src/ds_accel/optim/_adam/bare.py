"""The `bare_adam` op: Adam for engines that keep their own master weights and step counts."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_accel.contracts import InPlace, Input, Op, Scalar
from ds_accel.optim._adam.contract import AdamConfig
from ds_accel.tensors import FLOATS, check_disjoint, in_layout_of, is_dense

_OPERAND = re.compile(r"\b(param|grad|exp_avg|exp_avg_sq|copy)\b")
_WRITTEN = {"param": 0, "exp_avg": 2, "exp_avg_sq": 3, "copy": 4}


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
    entries = _validated(tensors, bf16_copies, scalars)
    if undo and not (scalars.keep and all(grad.isfinite().all() for grad in tensors.grads)):
        cause = "a gradient is not finite" if scalars.keep else "lr * weight_decay is 1"
        raise ValueError(f"the step cannot be undone: {cause}, so the old values are lost")
    kernels = [BARE_ADAM.select(p.device, p.dtype, avg.dtype)[1] for p, _, avg, *_ in entries]
    for kernel, entry in zip(kernels, entries, strict=True):
        # Any dense order serves an elementwise kernel, so few layouts need a copy.
        model = entry[0] if is_dense(entry[0]) else torch.empty_like(entry[0], device="meta")
        staged = [None if tensor is None else in_layout_of(model, tensor) for tensor in entry]
        flat = (None if t is None else t.as_strided((t.numel(),), (1,)) for t in staged)
        kernel(*flat, scalars, undo)
        written = [index for index in _WRITTEN.values() if entry[index] is not None]
        for index in written:
            if staged[index] is not entry[index]:
                entry[index].copy_(staged[index])
        torch.autograd.graph.increment_version([entry[index] for index in written])


def _scalars(config: AdamConfig, step: float, grad_factor: float) -> AdamScalars:
    lr, beta1, beta2 = float(config.lr), config.beta1, config.beta2
    return AdamScalars(
        *(config.sign * grad_factor, config.l2, 1 - lr * config.decay),
        *(beta1, 1 - beta1, beta2, 1 - beta2),
        *(lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step), config.eps),
    )


def _validated(
    tensors: BareAdamTensors, copies: Sequence[Tensor], scalars: AdamScalars
) -> list[Any]:
    for name, column in {**tensors._asdict(), "bf16_copies": copies or tensors.params}.items():
        if len(column) != len(tensors.params):
            raise ValueError(f"there are {len(tensors.params)} params but {len(column)} {name}")
    entries = list(zip_longest(*tensors, copies))
    for index, entry in enumerate(entries):
        try:
            BARE_ADAM.check(*entry, scalars, False)
        except (TypeError, ValueError) as error:
            problem = _OPERAND.sub(rf"\g<0> of parameter {index}", str(error))
            raise type(error)(
                problem.replace("grad of", "the gradient of").replace("param of ", "")
            ) from None
    if len(entries) > 1:
        check_disjoint(
            (entry[place], f"the {name} of parameter {index}")
            for index, entry in enumerate(entries)
            for name, place in _WRITTEN.items()
            if entry[place] is not None
        )
    return [entry for entry in entries if entry[0].numel()]


def _bare_adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None,
    scalars: AdamScalars,
    undo: bool,
) -> None:
    """One Adam step with no master weights, or with `undo`, its reversal. DeepSpeed calls it.

    `copy` receives the new parameter. Arithmetic is float32, and each stored value is rounded once.
    """
    s, weight, avg, avg_sq = scalars, param.float(), exp_avg.float(), exp_avg_sq.float()
    if undo:
        weight = (weight + avg * s.step_size / (avg_sq.sqrt() * s.unbias2 + s.eps)) / s.keep
    grad = grad.float() * s.grad_factor
    if s.l2:
        grad += weight * s.l2
    if undo:  # a beta of 0 has forgotten the old moment, and the next step will not ask for it
        avg = (avg - grad * s.rest1) / (s.beta1 or 1)
        avg_sq = ((avg_sq - grad * s.rest2 * grad) / (s.beta2 or 1)).clamp_(min=0)
    else:
        avg = avg * s.beta1 + grad * s.rest1
        avg_sq = avg_sq * s.beta2 + grad * s.rest2 * grad
        weight = weight * s.keep - avg * s.step_size / (avg_sq.sqrt() * s.unbias2 + s.eps)
    for target, values in ((param, weight), (exp_avg, avg), (exp_avg_sq, avg_sq), (copy, weight)):
        if target is not None:
            target.copy_(values)


BARE_ADAM = Op(
    "bare_adam",
    _bare_adam,
    {
        "param": InPlace("*count"),
        "grad": Input("*count"),
        "exp_avg": InPlace("*count", "state_dtype"),
        "exp_avg_sq": InPlace("*count", "state_dtype"),
        "copy": InPlace("*count", torch.bfloat16, default=None),
        "scalars": Scalar(AdamScalars),
        "undo": Scalar(bool),
    },
    dtypes={"dtype": FLOATS, "state_dtype": (torch.float32, "dtype")},
    cases="ds_accel.optim._adam.bare_cases:CASES",
)
