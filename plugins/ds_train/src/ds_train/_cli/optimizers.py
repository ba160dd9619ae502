"""The model and optimizer that `--optimizer` asks for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from torch import nn

import ds_accel
import ds_train
from ds_train import _placement


def set_up(model: nn.Module, dtype: torch.dtype, options: argparse.Namespace) -> tuple[Any, Any]:
    settings = {"lr": options.lr, "max_grad_norm": options.max_grad_norm, "weight_decay": 0.01}
    if options.optimizer == "adamw":
        return ds_train.prepare(
            model, options.stage, dtype, options.offload, find_unused_parameters=False, **settings
        )
    accelerator = ds_accel.get_accelerator()
    (accelerator.fast_bf16 if dtype == torch.bfloat16 else accelerator.fast_fp32)()
    _placement.place(model, accelerator.device(), dtype)
    _placement.cast_inputs(model, dtype)
    freeze_step = options.freeze_step or max(1, options.steps // 6)
    if options.optimizer == "zero-one-adam":
        return model, ds_train.ZeroOneAdam(
            model.parameters(),
            var_freeze_step=freeze_step,
            var_update_scaler=max(1, min(40, 4 * freeze_step // 5)),
            local_step_scaler=max(1, options.steps // 3),
            **settings,
        )
    kind = ds_train.OneBitAdam if options.optimizer == "onebit-adam" else ds_train.OneBitLamb
    never = options.optimizer == "lamb"
    return model, kind(
        model.parameters(), freeze_step=sys.maxsize if never else freeze_step, **settings
    )
