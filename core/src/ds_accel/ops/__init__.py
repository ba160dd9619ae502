"""The built-in ops, each served by the best kernel for its tensors' device."""

from ds_accel.contracts import kernel_for, pin, selected_kernel
from ds_accel.ops._bits import packbits, unpackbits
from ds_accel.ops._layers import add_layer_norm, bias_gelu, layer_norm, linear
from ds_accel.ops._signs import average_signs, compress_signs
from ds_accel.optim._adam.address_table import AddressTable
from ds_accel.optim._adam.bare import AdamScalars, BareAdamTensors, bare_adam
from ds_accel.optim._adam.contract import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.optim._adam.functional import PlannedAdam, adam
from ds_accel.optim._clipping import Outcome as AdamOutcome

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
    "average_signs",
    "bare_adam",
    "bias_gelu",
    "compress_signs",
    "kernel_for",
    "layer_norm",
    "linear",
    "packbits",
    "pin",
    "selected_kernel",
    "unpackbits",
]
