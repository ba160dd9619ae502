"""AdamW in about 7 bytes for each bfloat16 parameter, its weight and gradient included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from ds_accel.ops import AdamConfig
from ds_accel.optim import FusedAdamW, UpdateRule, decode_lean_state
from ds_train._lean.contract import BFLOAT16_RULE, FLOAT32_RULE

SMALL = 4096  # a tensor with fewer elements keeps float32 state


class LeanAdamW(FusedAdamW):
    """`FusedAdamW` with 8-bit moments, and an 8-bit remainder in place of each master weight.

    It steps bfloat16 and float32 parameters. Tensors of under 4,096 elements keep float32 state,
    and so does any group with `fp32_state=True`. It has no AMSGrad.
    """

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
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            max_grad_norm=max_grad_norm,
        )

    def config_of(self, group: dict[str, Any]) -> AdamConfig:
        config = super().config_of(group)
        if group.get("amsgrad"):
            raise ValueError("LeanAdamW has no amsgrad; use FusedAdamW")
        if config.l2:
            raise ValueError("LeanAdamW's weight decay is always decoupled; use FusedAdam for L2")
        if not isinstance(group.get("fp32_state", False), bool):
            raise ValueError(f"fp32_state must be True or False, not {group['fp32_state']!r}")
        return config

    def rules_for(self, params: Sequence[Tensor], group: dict[str, Any]) -> list[UpdateRule]:
        rules = super().rules_for(params, group)
        if group.get("fp32_state"):
            return rules
        # A DTensor counts all its shards, so every rank chooses alike.
        return [
            plain if param.numel() < SMALL else _lean_rule(param)
            for param, plain in zip(params, rules, strict=True)
        ]

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes Adam's state too. A group keeps its own `fp32_state` if the saved one has none."""

        def keep_choice(_: object, saved: StateDict) -> StateDict:
            groups = list(saved["param_groups"])
            for index, ours in enumerate(self.param_groups[: len(groups)]):
                if "fp32_state" in ours:
                    groups[index] = {"fp32_state": ours["fp32_state"], **groups[index]}
            return {**saved, "param_groups": groups}

        with self.register_load_state_dict_pre_hook(keep_choice):
            super().load_state_dict(state_dict)

    def adamw_state_dict(self) -> StateDict:
        """The state dict in float32, for `torch.optim.AdamW`. It is about four times as large."""
        saved = self.state_dict()
        for theirs, group in zip(saved["param_groups"], self.param_groups, strict=True):
            for key, param in zip(theirs["params"], group["params"], strict=True):
                if key in saved["state"]:
                    state = decode_lean_state(param, saved["state"][key])
                    # torch keeps what it loads, and would go on counting in our tensors.
                    shared = {name for name in state if state[name] is self.state[param].get(name)}
                    saved["state"][key] = {
                        name: value.clone() if name in shared and torch.is_tensor(value) else value
                        for name, value in state.items()
                    }
        return saved


def _lean_rule(param: Tensor) -> UpdateRule:
    return BFLOAT16_RULE if param.dtype == torch.bfloat16 else FLOAT32_RULE
