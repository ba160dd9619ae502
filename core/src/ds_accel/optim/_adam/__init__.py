"""Drop-in Adam and AdamW, and in this package's modules, the `adam` and `bare_adam` ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ds_accel.optim._adam.contract import AMSGRAD_RULE, PLAIN_RULE, AdamConfig
from ds_accel.optim._optimizer import FusedOptimizer
from ds_accel.optim._rule import UpdateRule


class FusedAdam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` on a fused kernel, with its arguments, defaults and state dicts.

    16-bit parameters get float32 master weights and moments. `max_grad_norm` clips the global norm
    of all groups' gradients. With that or a `GradScaler`, a non-finite gradient skips the step:
    see `step_skipped`. Gradients are never written. `foreach` and `fused` choose among torch's
    implementations, so here they have no effect.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(max_grad_norm)
        torch.optim.Adam.__init__(
            self,
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def config_of(self, group: dict[str, Any]) -> AdamConfig:
        missing = [key for key in ("lr", "betas", "eps", "weight_decay") if key not in group]
        if missing:
            raise ValueError(f"the parameter group has no {', '.join(missing)}; is it Adam's?")
        lr = group["lr"]
        if not isinstance(lr, Tensor) or (lr.is_cpu and lr.numel() == 1):
            lr = float(lr)
        beta1, beta2 = group["betas"]
        return AdamConfig(
            lr=lr,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            decoupled=bool(group.get("decoupled_weight_decay")),
            maximize=bool(group.get("maximize")),
        )

    def rules_for(self, params: Sequence[Tensor], group: dict[str, Any]) -> list[UpdateRule]:
        return [AMSGRAD_RULE if group.get("amsgrad") else PLAIN_RULE] * len(params)


class FusedAdamW(FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW` on a fused kernel. See `FusedAdam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
        )
