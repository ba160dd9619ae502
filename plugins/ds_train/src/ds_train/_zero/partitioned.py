"""Stage 1: torch's ZeroRedundancyOptimizer around one of our optimizers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from ds_accel.optim import FusedAdam


class PartitionedAdam(ZeroRedundancyOptimizer):
    optim: FusedAdam

    def __init__(self, whole: FusedAdam, device: torch.device) -> None:
        """`whole` has all the parameters and has not stepped. It keeps this rank's share."""

        def keep_share(local_groups: list[dict[str, Any]], **defaults: Any) -> FusedAdam:
            whole.param_groups = local_groups
            return whole

        super().__init__([dict(group) for group in whole.param_groups], keep_share)  # type: ignore[arg-type]
        self.defaults.update(self.optim.defaults)  # schedulers look for "betas" there
        self.optim.share_norm(self.process_group, device)

    @property
    def max_grad_norm(self) -> float | None:
        return self.optim.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self.optim.max_grad_norm = value

    @property
    def grad_norm(self) -> Tensor | None:
        return self.optim.grad_norm

    @property
    def step_skipped(self) -> bool:
        return self.optim.step_skipped

    def _verify_same_dense_param_type(self) -> None:
        """One dtype matters only to flat buckets, which are not in use."""
