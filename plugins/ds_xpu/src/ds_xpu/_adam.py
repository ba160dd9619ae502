"""`adam` and `lean_adamw`: two launches for any number of tensors, and no synchronize."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors, AddressTable
from ds_xpu._launcher import Given, launch

_BLOCK = 4096


class SyclAdam(AdamKernel):
    _kernel = "adam"

    def __init__(self, batch: AdamTensors) -> None:
        self._table = table = AddressTable(batch, [_BLOCK], self._columns(batch))
        self._sums = torch.empty(table.blocks[0], 2, dtype=torch.float32, device=table.device)
        has_fp64 = torch.xpu.get_device_properties(table.device.index).has_fp64
        self._widest = torch.float64 if has_fp64 else torch.float32

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        launch("sum_squares", self._given(batch), sums=self._sums)
        plain, scaled = self._sums.sum(0, dtype=self._widest).unbind()
        return plain + scaled * 2.0**80 * 2.0**80

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        table, (log_beta1, log_beta2) = self._table, config.log_betas
        lr = config.lr.to(table.device, torch.float32) if isinstance(config.lr, Tensor) else None
        numbers = {
            **{"lr": config.lr if lr is None else 0, "decay": config.decay, "l2": config.l2},
            **{"rest1": 1 - config.beta1, "rest2": 1 - config.beta2, "sign": config.sign},
            **{"log_beta1": log_beta1, "log_beta2": log_beta2, "eps": config.eps},
        }
        given = self._given(batch) | {name: float(value) for name, value in numbers.items()}
        given |= {"lr_tensor": lr, "grad_factor": grad_factor}
        launch("count_step", {k: given[k] for k in ("device", "table", "count", "grad_factor")})
        launch(self._kernel, given, param_dtype=batch.params[0].dtype)

    def _columns(self, batch: Any) -> list[Any]:
        return []  # Adam's own

    def _given(self, batch: AdamTensors) -> Given:
        table = self._table
        return {
            **{"device": table.device, "table": table.rows, "count": table.count},
            **{"blocks": table.blocks[0], "block_size": _BLOCK},
            **{"grads": table.grads(batch), "grad_dtype": batch.grads[0].dtype},
        }


class SyclLeanAdamW(SyclAdam):
    _kernel = "lean_adamw"

    def _columns(self, batch: Any) -> list[Any]:
        state = batch.remainders, batch.exp_avg_codes, batch.exp_avg_sq_codes, batch.scales
        return [batch.params, *state, batch.steps]
