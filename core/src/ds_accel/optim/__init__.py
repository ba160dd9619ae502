"""Optimizers that run on the best kernel for each parameter's device, and what they are made of."""

from ds_accel.optim._adam import FusedAdam, FusedAdamW
from ds_accel.optim._adam.lean_state import decode_lean_state
from ds_accel.optim._clipping import Clipping
from ds_accel.optim._optimizer import FusedOptimizer
from ds_accel.optim._rule import KernelMaker, State, UpdateKernel, UpdateRule, repair_master

__all__ = [
    "Clipping",
    "FusedAdam",
    "FusedAdamW",
    "FusedOptimizer",
    "KernelMaker",
    "State",
    "UpdateKernel",
    "UpdateRule",
    "decode_lean_state",
    "repair_master",
]
