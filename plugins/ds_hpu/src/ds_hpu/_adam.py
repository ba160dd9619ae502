"""Adam through `torch.ops.hpu.optimizer_adamw`.

That op computes `w = w * decay + neg_step * m / (sqrt(v) + eps)`. Bias correction, L2 decay and
16-bit weights are ours to add, and it only ever sees fp32, in which its scalars keep their value.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import torch
from habana_frameworks.torch.utils.internal import is_lazy
from torch import Tensor

from ds_accel import FallbackWarning
from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors
from ds_accel.tensors import add_one
from ds_hpu._lazy import mark_step

# Eager mode compiles a graph for each eps. On this grid, beta2 = 0.999 needs at most 81 of them,
# and eps is within 2.2% of its exact value.
_EPS_STEPS_PER_OCTAVE = 16


class HpuAdam(AdamKernel):
    def sum_squares(self, batch: AdamTensors) -> Tensor:
        return torch.stack([grad.float().square().sum() for grad in batch.grads]).sum()

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        mark_step()
        if batch.max_exp_avg_sqs:
            message = "Gaudi's fused Adam has no AMSGrad, so that runs on the slow reference"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            super().update(batch, config, grad_factor)
        else:
            self._update_fused(batch, config, grad_factor)
        mark_step()

    def _update_fused(self, batch: AdamTensors, config: AdamConfig, factor: Tensor | None) -> None:
        # The op takes eps from the host, so the counts must come back: one read, with the factor.
        counts = torch.stack([*batch.steps, *([] if factor is None else [factor])]).tolist()
        scale = config.sign * (1.0 if factor is None else counts.pop())
        if math.isnan(scale):
            return
        weights, grads = self.current_weights(batch), [grad.float() for grad in batch.grads]
        if scale != 1:  # as a tensor, so that a new value is not a new graph
            multiplier = _scalar(scale, weights[0])
            grads = [grad * multiplier[0] for grad in grads]
        if config.l2:
            grads = [g.add(w, alpha=config.l2) for g, w in zip(grads, weights, strict=True)]
        for count in set(counts):
            alike = [index for index, other in enumerate(counts) if other == count]
            columns = grads, weights, batch.exp_avgs, batch.exp_avg_sqs
            _call_op([[column[index] for index in alike] for column in columns], config, count + 1)
        add_one(batch.steps)
        self.round_into_params(batch)


def _call_op(columns: Sequence[list[Tensor]], config: AdamConfig, step: float) -> None:
    lr, like = float(config.lr), columns[1][0]
    root = math.sqrt(1 - config.beta2**step)
    neg_step = _scalar(-lr * root / (1 - config.beta1**step), like)
    keep = 1 - lr * config.decay
    decay: tuple[object, ...] = (keep,)
    if not is_lazy():
        root = 2 ** (round(math.log2(root) * _EPS_STEPS_PER_OCTAVE) / _EPS_STEPS_PER_OCTAVE)
        decay = _scalar(keep, like), bool(config.decay)
    # Moving the correction from sqrt(v) into the step size scales eps by it too.
    torch.ops.hpu.optimizer_adamw(
        *columns, neg_step, config.beta1, config.beta2, config.eps * root, *decay
    )


def _scalar(value: float, like: Tensor) -> Tensor:
    return torch.tensor([value], dtype=torch.float32, device="cpu").to(
        like.device, non_blocking=True
    )
