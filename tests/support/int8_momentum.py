"""An optimizer with 8-bit state, made from the public mechanism alone, as a plugin would."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel import Op
from ds_accel.optim import FusedOptimizer, State, UpdateKernel, UpdateRule
from ds_accel.tensors import FLOATS

PLUGIN = """
    @hookimpl
    def ds_contracts():
        return [OpOffer(name="int8_momentum", load="support.int8_momentum:OP")]
"""
BLOCK = 4


class Batch(NamedTuple):
    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    steps: Sequence[Tensor]
    masters: Sequence[Tensor]
    codes: Sequence[Tensor]
    scales: Sequence[Tensor]


def in_memory_order(tensor):
    return tensor.as_strided([tensor.numel()], [1])


class Kernel(UpdateKernel):
    def update(self, batch, config, grad_factor):
        factor = 1.0 if grad_factor is None else float(grad_factor)
        if math.isnan(factor):
            return
        lr, beta = config
        rows = self.current_weights(batch), batch.grads, batch.codes, batch.scales, batch.steps
        for *flat, scales, step in zip(*rows, strict=True):
            weight, grad, codes = map(in_memory_order, flat)
            block_of = torch.arange(len(codes)) // BLOCK
            momentum = codes * scales[block_of] * beta + grad.float() * factor
            weight -= lr * momentum
            scales.zero_().scatter_reduce_(0, block_of, momentum.abs() / 127, "amax")
            codes.copy_((momentum / scales[block_of]).nan_to_num().round())
            step += 1
        self.round_into_params(batch)


DTYPES = {"param_dtype": FLOATS, "grad_dtype": FLOATS}
OP = Op("int8_momentum", Kernel, {}, dtypes=DTYPES, cases={}, tuned_reference=True)
STATE = {"code": State(torch.int8), "scale": State(torch.float32, block=BLOCK)}
RULE = UpdateRule("Int8Momentum", OP, Batch, STATE)


class Int8Momentum(FusedOptimizer):
    def __init__(self, params, lr=0.1, momentum=0.9, max_grad_norm=None, offload=None):
        self._offload = offload
        super().__init__(params, {"lr": lr, "momentum": momentum}, max_grad_norm)

    def config_of(self, group):
        return group["lr"], group["momentum"]

    def rules_for(self, params, group):
        return [RULE] * len(params)

    def offload_kernel(self):
        return getattr(self, "_offload", None)
