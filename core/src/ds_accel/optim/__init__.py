"""Optimizers that run on the best kernel for each parameter's device."""

from ds_accel.optim._adam import FusedAdam, FusedAdamW

__all__ = ["FusedAdam", "FusedAdamW"]
