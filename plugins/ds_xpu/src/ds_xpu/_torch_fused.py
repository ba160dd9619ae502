"""Adam through torch's own fused kernel, for SYCL runtimes that ours cannot serve."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors
from ds_xpu import _internals

_torch = _internals.fused_functions()


class TorchFusedAdam(AdamKernel):
    def sum_squares(self, batch: AdamTensors) -> Tensor:
        norms = _torch.foreach_norm(list(batch.grads), 2, dtype=torch.float32)
        return torch.stack(norms).square().sum()

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        grads, skip = [grad.float() for grad in batch.grads], None
        if grad_factor is None:
            _torch.foreach_add(list(batch.steps), 1)
        else:
            grads, skip = list(_torch.foreach_mul(grads, grad_factor)), grad_factor.isnan().float()
            _torch.foreach_add(list(batch.steps), [1 - skip] * len(grads))
        fused = _torch.fused_adamw if config.decoupled else _torch.fused_adam
        fused(
            self.current_weights(batch),
            grads,
            *map(list, (batch.exp_avgs, batch.exp_avg_sqs, batch.max_exp_avg_sqs, batch.steps)),
            lr=config.lr,
            beta1=config.beta1,
            beta2=config.beta2,
            weight_decay=config.weight_decay,
            eps=config.eps,
            amsgrad=bool(batch.max_exp_avg_sqs),
            maximize=config.maximize,
            found_inf=skip,
        )
        self.round_into_params(batch)
