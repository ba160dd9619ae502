"""The built-in ops, each served by the best kernel for its tensors' device."""

import sys

from ds_accel.contracts import kernel_for, pin, selected_kernel
from ds_accel.ops._attention import attend, masked_softmax, split_qkv
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.ops._rowwise import add_layer_norm, bias_gelu, bias_residual, layer_norm, linear
from ds_accel.ops._signs import average_signs, compress_signs
from ds_accel.optim._adam.address_table import AddressTable
from ds_accel.optim._adam.bare import AdamScalars, BareAdamTensors, bare_adam
from ds_accel.optim._adam.contract import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.optim._adam.functional import PlannedAdam, adam
from ds_accel.optim._step import Outcome as AdamOutcome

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

# Pickles from release 0.1.0 look for these classes in the modules that then held them.
for _former in ("_adam_contract", "_adam_step", "_bare_adam"):
    sys.modules[f"{__name__}.{_former}"] = sys.modules[__name__]
