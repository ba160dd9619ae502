"""The ops, as launches of the kernels in sycl/kernels.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors, AddressTable
from ds_xpu._runtime import GROUP_SIZE, kernels, launch

_BLOCK = 4096
_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# Building here, as the kernel loads, lets a failure fall back before any step has begun.
kernels(torch.device("xpu", torch.xpu.current_device()))


class SyclAdam(AdamKernel):
    def __init__(self, batch: AdamTensors) -> None:
        self._table = table = AddressTable(batch, [_BLOCK])
        self._sums = torch.empty(table.blocks[0], 2, dtype=torch.float32, device=table.device)
        has_fp64 = torch.xpu.get_device_properties(table.device.index).has_fp64
        self._widest = torch.float64 if has_fp64 else torch.float32

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        table = self._table
        launch("sum_squares", table.device, table.blocks[0], [*self._head(batch), self._sums])
        plain, scaled = self._sums.sum(0, dtype=self._widest).unbind()
        return plain + scaled * 2.0**80 * 2.0**80

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        table = self._table
        lr = config.lr.to(table.device, torch.float32) if isinstance(config.lr, Tensor) else None
        launch(
            "count_step", table.device, _groups(table.count), [table.rows, table.count, grad_factor]
        )
        whole = [*self._head(batch), _DTYPE_CODES[batch.params[0].dtype], grad_factor, lr]
        real = [float(config.lr) if lr is None else 0, config.sign, config.l2, config.decay]
        real += [1 - config.beta1, 1 - config.beta2, *config.log_betas, config.eps]
        launch("update", table.device, table.blocks[0], whole, real)

    def _head(self, batch: AdamTensors) -> list[int | Tensor]:
        table = self._table
        return [table.rows, table.count, table.grads(batch), _DTYPE_CODES[batch.grads[0].dtype]]


def packbits(values: Tensor, bits: Tensor) -> None:
    whole = values, bits, len(values), _DTYPE_CODES[values.dtype]
    launch("packbits", values.device, _groups(len(bits)), whole)


def unpackbits(bits: Tensor, values: Tensor) -> None:
    whole = values, bits, len(values), _DTYPE_CODES[values.dtype]
    launch("unpackbits", values.device, _groups(len(values)), whole)


def _groups(items: int) -> int:
    return -(-items // GROUP_SIZE)
