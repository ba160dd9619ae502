"""Stage 1: torch's ZeroRedundancyOptimizer around one of our optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer

from ds_accel.optim import FusedAdam


class PartitionedAdam(ZeroRedundancyOptimizer):
    optim: FusedAdam

    def __init__(
        self,
        groups: list[dict[str, Any]],
        make: Callable[[list[dict[str, Any]]], FusedAdam],
        device: torch.device,
    ) -> None:
        def make_local(local_groups: list[dict[str, Any]], **defaults: Any) -> FusedAdam:
            return make(local_groups)

        super().__init__(groups, make_local)  # type: ignore[arg-type]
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
