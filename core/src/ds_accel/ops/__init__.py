"""Ops: one contract each, served by the best kernel for the tensors' device."""

from ds_accel._dispatch import pin, selected_kernel
from ds_accel.ops._adam_contract import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.ops._adam_step import AdamOutcome, PlannedAdam, adam
from ds_accel.ops._address_table import AddressTable
from ds_accel.ops._bare_adam import AdamScalars, BareAdamTensors, bare_adam
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.ops._signs import average_signs, compress_signs

__all__ = [
    "AdamConfig",
    "AdamKernel",
    "AdamOutcome",
    "AdamScalars",
    "AdamTensors",
    "AddressTable",
    "BareAdamTensors",
    "KernelFactory",
    "PlannedAdam",
    "adam",
    "average_signs",
    "bare_adam",
    "compress_signs",
    "packbits",
    "pin",
    "selected_kernel",
    "unpackbits",
]
