"""Making the optimizer that `prepare` was asked for, in the form that a stage needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ds_accel.optim import Clipping, FusedAdam, FusedAdamW
from ds_train._inspection import Groups, listed
from ds_train._lean.optimizer import LeanAdamW
from ds_train._offload import CPUAdam, CPULeanAdamW
from ds_train._optimizers import checks
from ds_train._optimizers.adapted import AdaptedOptimizer

__all__ = ["AdaptedOptimizer", "Recipe"]

_OFFLOADED: dict[Any, Any] = {
    **dict.fromkeys((FusedAdam, FusedAdamW, CPUAdam), CPUAdam),
    **dict.fromkeys((LeanAdamW, CPULeanAdamW), CPULeanAdamW),
}


class Recipe:
    """`factory(groups, **options)` gives an optimizer, or several that share out the parameters."""

    def __init__(
        self, factory: Callable[..., Any] | None, options: Mapping[str, Any], offload: bool = False
    ) -> None:
        if isinstance(factory, Optimizer) or not (factory is None or callable(factory)):
            raise TypeError(
                "optimizer must be a class or a function of the groups, not "
                f"{type(factory).__name__}; prepare() makes it once the parameters are in place"
            )
        checks.check_class(factory)
        options = dict(options)
        self._max_grad_norm = options.pop("max_grad_norm", None)
        Clipping().max_grad_norm = self._max_grad_norm  # checks the value
        if factory is None and "decoupled_weight_decay" in options:
            factory, options = FusedAdam, {"weight_decay": 1e-2, **options}
        factory = factory or FusedAdamW
        if offload and factory is FusedAdamW:
            options = {"weight_decay": 1e-2, "decoupled_weight_decay": True, **options}
        if offload and factory not in list(_OFFLOADED):
            raise ValueError(
                "offload=True steps with our Adam or LeanAdamW; leave out optimizer= or offload="
            )
        chosen: Callable[..., Any] = _OFFLOADED[factory] if offload else factory
        self._factory = functools.partial(chosen, **options)

    def check(self, groups: Groups, stage: int, has_bf16: bool) -> None:
        """Raise unless `build` will work. The model is left as it is."""
        parts = self._make(groups)
        checks.check_parameters(parts, groups)
        if not _is_ours(parts):
            is_plain = not (stage or has_bf16) and self._max_grad_norm is None
            checks.check_kind(parts, stage, is_plain)
            if stage or has_bf16:
                checks.try_on_stand_ins(self._make, parts, groups, apart=stage > 0)

    def build(self, groups: Groups, stage: int, device: torch.device) -> Optimizer:
        parts = self._make(groups)
        if not _is_ours(parts):
            return AdaptedOptimizer(parts, self._make, stage, self._max_grad_norm)
        ours: Any = parts[0]
        if self._max_grad_norm is not None:
            ours.max_grad_norm = self._max_grad_norm
        if stage != 1:
            return parts[0]
        from ds_train._zero.partitioned import PartitionedAdam

        return PartitionedAdam(ours, device)

    def _make(self, groups: Groups) -> list[Optimizer]:
        # Optimizers write their defaults into the groups that they are given.
        return listed(self._factory([{**g, "params": list(g["params"])} for g in groups]))


def _is_ours(parts: list[Optimizer]) -> bool:
    """These keep masters, clip and step shards by themselves, in one fused pass."""
    return len(parts) == 1 and isinstance(parts[0], FusedAdam)
