"""The model and optimizer that `--optimizer` asks for."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import ds_accel
import ds_train
from ds_accel.tensors import local_shard
from ds_accel.weights import dither, dithered
from ds_train._cli.options import ADAMWS
from ds_train._cli.task import Task
from ds_train._process_group import local, position
from ds_train._zero import casting, placement
from ds_train._zero.weights import Weights


def set_up(
    model: torch.nn.Module, task: Task, dtype: torch.dtype, options: argparse.Namespace
) -> tuple[Any, Any]:
    weights = task.weights
    settings = {"lr": options.lr, "max_grad_norm": options.max_grad_norm, "weight_decay": 0.01}
    if options.optimizer in ADAMWS:
        model, optimizer = ds_train.prepare(
            model,
            options.stage,
            dtype,
            options.offload,
            optimizer=ds_train.LeanAdamW if options.optimizer == "lean-adamw" else None,
            weights=weights,
            find_unused_parameters=task.may_leave_parameters_unused,
            **settings,
        )
        if options.out:  # the weights are pretrained
            _dither_masters(optimizer, options.offload)
        return model, optimizer
    accelerator, sources = ds_accel.get_accelerator(), None
    (accelerator.fast_bf16 if dtype == torch.bfloat16 else accelerator.fast_fp32)()
    if weights is not None:
        stored = local(lambda: Weights(model, weights), ValueError)
        stored.complete_model(None)
        sources = stored.sources
    placement.place(model, accelerator.device(), dtype, sources=sources)
    casting.cast_inputs(model, dtype)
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


def _dither_masters(optimizer: Any, on_host: bool) -> None:
    """Masters that start on bf16's grid would round most of a short run's updates away."""
    own = getattr(optimizer, "optim", optimizer)  # at stage 1, this rank's part
    rank, ranks = position()
    for group in own.param_groups:
        params = [param for param in group["params"] if param.dtype == torch.bfloat16]
        for param, rule in zip(params, own.rules_for(params, group), strict=True):
            weights = local_shard(param).detach().to("cpu" if on_host else param.device)
            rows = -(-len(param) // ranks) * rank if isinstance(param, DTensor) else 0
            key, make = ("master", dithered) if rule.keeps_master else ("remainder", dither)
            values = make(weights, rows * param.shape[1:].numel())
            state = torch.empty_like(param, dtype=values.dtype, device=values.device)
            local_shard(state).copy_(values)
            own.state[param][key] = state
