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
        launch("sum_squares", table.device, table.blocks[0], sums=self._sums, **self._head(batch))
        plain, scaled = self._sums.sum(0, dtype=self._widest).unbind()
        return plain + scaled * 2.0**80 * 2.0**80

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        table = self._table
        lr = config.lr.to(table.device, torch.float32) if isinstance(config.lr, Tensor) else None
        shared = {**self._head(batch), "grad_factor": grad_factor}
        launch("count_step", table.device, _groups(table.count), **shared)
        log_beta1, log_beta2 = config.log_betas
        launch(
            "update",
            table.device,
            table.blocks[0],
            dtype=_DTYPE_CODES[batch.params[0].dtype],
            lr=float(config.lr) if lr is None else 0,
            lr_tensor=lr,
            sign=config.sign,
            l2=config.l2,
            decay=config.decay,
            rest1=1 - config.beta1,
            rest2=1 - config.beta2,
            log_beta1=log_beta1,
            log_beta2=log_beta2,
            eps=config.eps,
            **shared,
        )

    def _head(self, batch: AdamTensors) -> dict[str, int | Tensor]:
        table, grad_dtype = self._table, _DTYPE_CODES[batch.grads[0].dtype]
        return {
            "table": table.rows,
            "count": table.count,
            "grads": table.grads(batch),
            "grad_dtype": grad_dtype,
        }


def packbits(values: Tensor, bits: Tensor) -> None:
    _convert("packbits", len(bits), values, bits)


def unpackbits(bits: Tensor, values: Tensor) -> None:
    _convert("unpackbits", len(values), values, bits)


def _convert(name: str, items: int, values: Tensor, bits: Tensor) -> None:
    count, dtype = len(values), _DTYPE_CODES[values.dtype]
    launch(name, values.device, _groups(items), values=values, bits=bits, count=count, dtype=dtype)


def _groups(items: int) -> int:
    return -(-items // GROUP_SIZE)
