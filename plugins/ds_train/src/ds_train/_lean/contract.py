"""The contract of the `lean_adamw` op, and its reference kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel import Op
from ds_accel.ops import AdamConfig
from ds_accel.optim import UpdateKernel, UpdateRule, decode_lean_state
from ds_accel.tensors import FLOATS
from ds_train._lean import encoding
from ds_train._lean.encoding import GROUP, MOMENTS, REMAINDER

# 2^32 times the fractions of the square root of 2, the golden ratio and the square root of 3
_STRIDES = (0x6A09E667, 0x9E3779B9, 0xBB67AE85)


class LeanTensors(NamedTuple):
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    steps: Sequence[Tensor]
    exp_avg_codes: Sequence[Tensor]
    exp_avg_sq_codes: Sequence[Tensor]
    scales: Sequence[Tensor]
    remainders: Sequence[Tensor] = ()


class LeanKernel(UpdateKernel):
    """One AdamW step on 8-bit state. `load` gives a subclass of `ds_accel.optim.UpdateKernel`.

    It is built and called as `adam`'s kernel is. A batch has parallel lists of contiguous tensors:
    `params`, `grads`, `steps`, `exp_avg_codes` (int8), `exp_avg_sq_codes` (uint8), `scales` (an
    int32 for each 32 elements) and, for bfloat16 parameters, `remainders` (int8). `config` is an
    `AdamConfig` whose `l2` is 0. The manual's LeanAdamW page gives the format and the rounding.
    """

    def sum_squares(self, batch: LeanTensors) -> Tensor:
        """The sum of the gradients' squares, as a float32 or float64 scalar on their device."""
        sums = [
            grad.view(-1)[elements].float().square().sum()
            for grad in batch.grads
            for elements, _ in encoding.pieces(grad.numel())
        ]
        return torch.stack(sums).sum()

    def update(self, batch: LeanTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        """Decode, step as torch.optim.AdamW does in float32, encode, and add one to `steps`.

        Gradients count as multiplied by `grad_factor`, a float32 scalar on the device. If that is
        NaN, nothing may change. A group's result may depend only on its values and the step count.
        """
        factor = 1.0 if grad_factor is None else float(grad_factor)
        if math.isnan(factor):
            return
        keys = [*MOMENTS, *(REMAINDER if batch.remainders else ())]
        for index, (param, grad) in enumerate(zip(batch.params, batch.grads, strict=True)):
            step = int(batch.steps[index].add_(1))
            flat = {key: getattr(batch, f"{key}s")[index].view(-1) for key in keys}
            for elements, groups in encoding.pieces(param.numel()):
                state = {k: v[groups if k == "scale" else elements] for k, v in flat.items()}
                scaled = grad.view(-1)[elements].float() * (config.sign * factor)
                _step(param.view(-1)[elements], scaled, state, step, config)


def _step(
    param: Tensor, grad: Tensor, state: dict[str, Tensor], step: int, config: AdamConfig
) -> None:
    decoded, lr = decode_lean_state(param, state), float(config.lr)
    exp_avg = decoded["exp_avg"] * config.beta1 + grad * (1 - config.beta1)
    exp_avg_sq = decoded["exp_avg_sq"] * config.beta2 + grad * (1 - config.beta2) * grad
    weight = param
    if "master" in decoded:  # without the bit that decoding adds to a tie
        weight = (decoded["master"].view(torch.int32) & ~1).view(torch.float32)
    denominator = exp_avg_sq.sqrt() * (1 - config.beta2**step) ** -0.5 + config.eps
    step_size = lr / (1 - config.beta1**step)
    weight = weight * (1 - lr * config.decay) - exp_avg * step_size / denominator

    noise = _noise(step).to(param.device)
    codes = encoding.encode_moments(exp_avg, exp_avg_sq, (noise[0], noise[1]))
    if "master" in decoded:
        weight, codes["remainder"] = encoding.split_weights(weight, noise[2])
    param.copy_(weight)
    for key, values in codes.items():
        state[key].copy_(values)


def _noise(step: int) -> Tensor:
    """For each moment and the weight, and each place in a group.

    Multiples of an irrational number cover the interval more evenly than random numbers do, so
    the rounding errors of a steady drift cancel instead of adding up.
    """
    counts = [step + 1_000_003 * place for place in range(GROUP)]
    noise = [[count * stride % 2**32 >> 9 for count in counts] for stride in _STRIDES]
    return torch.tensor(noise, dtype=torch.int32, device="cpu")


LEAN_ADAMW = Op(
    "lean_adamw",
    LeanKernel,
    {},
    dtypes={"param_dtype": (torch.float32, torch.bfloat16), "grad_dtype": FLOATS},
    cases="ds_train._lean.cases:CASES",
)

FLOAT32_RULE, BFLOAT16_RULE = (
    UpdateRule("LeanAdamW", LEAN_ADAMW, LeanTensors, state, False, encoding.encode_state)
    for state in (MOMENTS, MOMENTS | REMAINDER)
)
