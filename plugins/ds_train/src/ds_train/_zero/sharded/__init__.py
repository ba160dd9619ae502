"""Stages 2 and 3: FSDP2, made to behave as one plain process does. `setup` puts it in place."""

from __future__ import annotations

from torch import nn
from torch.distributed.fsdp import FSDPModule


def settle(model: nn.Module) -> None:
    """Make sure that a model, sharded by us or not, holds its real parameters."""
    for module in model.modules():
        if "_ds_train_passes" in vars(module):
            vars(module)["_ds_train_passes"].settle()
        elif isinstance(module, FSDPModule):
            module.reshard()
