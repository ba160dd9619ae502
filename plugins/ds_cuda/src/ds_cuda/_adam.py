"""The Triton Adams: two launches for any number of tensors, and no synchronize."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors, AddressTable
from ds_cuda._kernels import adam as kernels
from ds_cuda._kernels.lean_adamw import lean_update
from ds_cuda._launch import DTYPE_CODES, on_device

UPDATE_BLOCK, UPDATE_WARPS = 2048, 8  # 1024 with 4 is 3% faster on Hopper, but spills
NORM_BLOCK, NORM_WARPS = 8192, 8
_COUNT_BLOCK = 128

# A recorded graph reads these for as long as it is replayed, which we cannot see.
_captured: list[object] = []


class TritonAdam(AdamKernel):
    def __init__(self, batch: AdamTensors) -> None:
        self._table = table = self._make_table(batch)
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
            common = table.rows, table.grads(batch), self._coefficients, table.count, grad_factor
            self._launch(batch, config, common)
            if table.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                _captured.append((table.memory(), self._coefficients, self._sums))

    def _make_table(self, batch: Any) -> AddressTable:
        return AddressTable(batch, [UPDATE_BLOCK, NORM_BLOCK])

    def _launch(self, batch: Any, config: AdamConfig, common: tuple[Any, ...]) -> None:
        kernels.update[(self._table.blocks[0],)](
            *common,
            config.sign,
            config.l2,
            *_betas_and_eps(config),
            PARAM=DTYPE_CODES[batch.params[0].dtype],
            GRAD=DTYPE_CODES[batch.grads[0].dtype],
            AMSGRAD=bool(batch.max_exp_avg_sqs),
            BLOCK=UPDATE_BLOCK,
            num_warps=UPDATE_WARPS,
        )


class TritonLeanAdamW(TritonAdam):
    def _make_table(self, batch: Any) -> AddressTable:
        state = batch.remainders, batch.exp_avg_codes, batch.exp_avg_sq_codes, batch.scales
        return AddressTable(batch, [UPDATE_BLOCK, NORM_BLOCK], [batch.params, *state, batch.steps])

    def _launch(self, batch: Any, config: AdamConfig, common: tuple[Any, ...]) -> None:
        lean_update[(self._table.blocks[0],)](
            *common,
            config.sign,
            *_betas_and_eps(config),
            PARAM=DTYPE_CODES[batch.params[0].dtype],
            GRAD=DTYPE_CODES[batch.grads[0].dtype],
            BLOCK=UPDATE_BLOCK,
            num_warps=UPDATE_WARPS,
            enable_fp_fusion=False,  # or a group's codes could depend on its tensor's alignment
        )


def _betas_and_eps(config: AdamConfig) -> list[float]:
    values = config.beta1, 1 - config.beta1, config.beta2, 1 - config.beta2, config.eps
    return list(map(float, values))
