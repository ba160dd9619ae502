"""1-bit Adam: arXiv 2102.02888."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ds_train._onebit.base import CompressedOptimizer
from ds_train._onebit.checks import check_count


class OneBitAdam(CompressedOptimizer):
    """AdamW on averaged gradients for `freeze_step` steps. Then the variance is frozen, and the
    ranks exchange their momentum at one bit for each element."""

    _KIND = "OneBitAdam"
    _SCHEDULE = ("freeze_step",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        freeze_step: int = 100_000,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float | None = None,
        amsgrad: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        check_count("freeze_step", freeze_step)
        self.freeze_step = freeze_step
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, {**defaults, **flags, "amsgrad": amsgrad}, max_grad_norm, group)

    def _is_exact(self, step: int) -> bool:
        return step <= self.freeze_step
