"""Stages 2 and 3: FSDP2, made to behave as one plain process does."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from ds_train import _hooks
from ds_train._sharded import guards
from ds_train._sharded.passes import Passes
from ds_train._sharded.unit import Unit, shard

__all__ = ["connect", "settle", "shard"]


def connect(model: Any, optimizer: Optimizer, device: torch.device, checks: bool) -> None:
    units = [Unit(m, name) for name, m in model.named_modules() if isinstance(m, FSDPModule)]
    model._ds_train_passes = passes = Passes(units, device, checks)
    _hooks.before_update(optimizer, passes.before_update)
    # Gradients that waited for their reduction would be whole, and out of zero_grad()'s sight.
    model.no_sync = contextlib.nullcontext
    for module in model.modules():
        if callable(getattr(type(module), "generate", None)):
            module.generate = passes.as_one_pass(module.generate)
    guards.install(model)


def settle(model: nn.Module) -> None:
    """Make sure that a model, sharded by us or not, holds its real parameters."""
    for module in model.modules():
        if "_ds_train_passes" in vars(module):
            vars(module)["_ds_train_passes"].settle()
        elif isinstance(module, FSDPModule):
            module.reshard()
