"""Ops: one contract each, served by the best kernel for the tensors' device."""

from ds_accel._dispatch import pin, selected_kernel
from ds_accel.ops._adam_contract import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.ops._adam_step import AdamOutcome, adam

__all__ = [
    "AdamConfig",
    "AdamKernel",
    "AdamOutcome",
    "AdamTensors",
    "KernelFactory",
    "adam",
    "pin",
    "selected_kernel",
]
