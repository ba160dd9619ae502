"""The model and optimizer that `--optimizer` asks for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch

import ds_accel
import ds_train
from ds_train import _placement
from ds_train._cli.options import ADAMWS
from ds_train._cli.task import Task
from ds_train._process_group import local
from ds_train._weights import Weights


def set_up(task: Task, dtype: torch.dtype, options: argparse.Namespace) -> tuple[Any, Any]:
    model, weights = task.model(), task.weights
    settings = {"lr": options.lr, "max_grad_norm": options.max_grad_norm, "weight_decay": 0.01}
    if options.optimizer in ADAMWS:
        return ds_train.prepare(
            model,
            options.stage,
            dtype,
            options.offload,
            optimizer=ds_train.LeanAdamW if options.optimizer == "lean-adamw" else None,
            weights=weights,
            find_unused_parameters=task.may_leave_parameters_unused,
            **settings,
        )
    accelerator, sources = ds_accel.get_accelerator(), None
    (accelerator.fast_bf16 if dtype == torch.bfloat16 else accelerator.fast_fp32)()
    if weights is not None:
        stored = local(lambda: Weights(model, weights), ValueError)
        stored.complete_model(None)
        sources = stored.sources
    _placement.place(model, accelerator.device(), dtype, sources=sources)
    _placement.cast_inputs(model, dtype)
    params = [param for param in model.parameters() if param.requires_grad]
    freeze_step = options.freeze_step or max(1, options.steps // 6)
    if options.optimizer == "zero-one-adam":
        return model, ds_train.ZeroOneAdam(
            params,
            var_freeze_step=freeze_step,
            var_update_scaler=max(1, min(40, 4 * freeze_step // 5)),
            local_step_scaler=max(1, options.steps // 3),
            **settings,
        )
    kind = ds_train.OneBitAdam if options.optimizer == "onebit-adam" else ds_train.OneBitLamb
    never = options.optimizer == "lamb"
    return model, kind(params, freeze_step=sys.maxsize if never else freeze_step, **settings)
