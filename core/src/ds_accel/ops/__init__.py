"""Ops: one contract each, served by the best kernel for the tensors' device."""

from ds_accel._dispatch import kernel_for, pin, selected_kernel
from ds_accel.ops._adam_contract import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.ops._adam_step import AdamOutcome, PlannedAdam, adam
from ds_accel.ops._address_table import AddressTable
from ds_accel.ops._attention import attend, masked_softmax, split_qkv
from ds_accel.ops._bare_adam import AdamScalars, BareAdamTensors, bare_adam
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.ops._linear import linear
from ds_accel.ops._rowwise import add_layer_norm, bias_gelu, bias_residual, layer_norm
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
    "add_layer_norm",
    "attend",
    "average_signs",
    "bare_adam",
    "bias_gelu",
    "bias_residual",
    "compress_signs",
    "kernel_for",
    "layer_norm",
    "linear",
    "masked_softmax",
    "packbits",
    "pin",
    "selected_kernel",
    "split_qkv",
    "unpackbits",
]
