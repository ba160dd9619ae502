"""Putting our passes and guards in place around a model that FSDP2 has sharded."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from ds_train import _hooks
from ds_train._internals.fsdp import Unit
from ds_train._zero.sharded import guards
from ds_train._zero.sharded.passes import Passes


def connect(model: Any, optimizer: Optimizer, device: torch.device, checks: bool) -> None:
    units = [Unit(m, name) for name, m in model.named_modules() if isinstance(m, FSDPModule)]
    vars(model)["_ds_train_passes"] = passes = Passes(units, device, checks)
    _hooks.before_update(optimizer, passes.before_update)
    # Gradients that waited for their reduction would be whole, and out of zero_grad()'s sight.
    model.no_sync = contextlib.nullcontext
    for module in model.modules():
        if callable(getattr(type(module), "generate", None)):
            module.generate = passes.as_one_pass(module.generate)
    guards.install(model)
