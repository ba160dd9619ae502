"""The Triton Adam: two launches for any number of tensors, and no synchronize."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors, AddressTable
from ds_cuda._kernels import adam as kernels
from ds_cuda._launch import DTYPE_CODES, on_device

UPDATE_BLOCK, UPDATE_WARPS = 2048, 8  # 1024 with 4 is 3% faster on Hopper, but spills
NORM_BLOCK, NORM_WARPS = 8192, 8
_COUNT_BLOCK = 128

# A recorded graph reads these for as long as it is replayed, which we cannot see.
_captured: list[object] = []


class TritonAdam(AdamKernel):
    def __init__(self, batch: AdamTensors) -> None:
        self._table = table = AddressTable(batch, [UPDATE_BLOCK, NORM_BLOCK])
        self._coefficients = torch.empty(3, table.count, dtype=torch.float32, device=table.device)
        self._sums = torch.empty(table.blocks[1], dtype=torch.float64, device=table.device)

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        table = self._table
        with on_device(table.device):
            kernels.sum_squares[(table.blocks[1],)](
                table.rows,
                table.grads(batch),
                self._sums,
                table.count,
                GRAD=DTYPE_CODES[batch.grads[0].dtype],
                BLOCK=NORM_BLOCK,
                num_warps=NORM_WARPS,
            )
        return self._sums.sum()  # rather than atomics, whose order would vary from run to run

    def grad_factor(  # type: ignore[override]
        self, squares: Tensor, max_norm: float | None, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if squares.device != self._table.device:
            return super().grad_factor(squares, max_norm, scale)
        norm, factor = torch.empty_like(squares), torch.empty_like(squares, dtype=torch.float32)
        with on_device(squares.device):
            kernels.judge_norm[(1,)](squares, scale, norm, factor, float(max_norm or math.inf))
        return norm, factor

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        table = self._table
        lr = config.lr.to(table.device) if isinstance(config.lr, Tensor) else None
        with on_device(table.device):
            kernels.count_step[(-(-table.count // _COUNT_BLOCK),)](
                table.rows,
                self._coefficients,
                table.count,
                grad_factor,
                lr,
                float(config.lr) if lr is None else 0.0,
                config.decay,
                *config.log_betas,
                BLOCK=_COUNT_BLOCK,
            )
            kernels.update[(table.blocks[0],)](
                table.rows,
                table.grads(batch),
                self._coefficients,
                table.count,
                grad_factor,
                config.sign,
                config.l2,
                *map(float, (config.beta1, 1 - config.beta1, config.beta2, 1 - config.beta2)),
                float(config.eps),
                PARAM=DTYPE_CODES[batch.params[0].dtype],
                GRAD=DTYPE_CODES[batch.grads[0].dtype],
                AMSGRAD=bool(batch.max_exp_avg_sqs),
                BLOCK=UPDATE_BLOCK,
                num_warps=UPDATE_WARPS,
            )
            if table.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                _captured.append((table.memory(), self._coefficients, self._sums))
