"""`adam` and `lean_adamw`, which take every tensor of a batch in one call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors
from ds_accel.optim import UpdateKernel
from ds_cpu import _headers
from ds_cpu._native import DTYPE_CODES, Native, Table


def _addresses(tensors: Sequence[Tensor]) -> Table | None:
    return _headers.addresses(tensors) if tensors else None


class NativeAdam(AdamKernel):
    _entry = "adam_update"

    def __init__(self, native: Native, batch: AdamTensors) -> None:
        columns: dict[str, Any] = batch._asdict()
        del columns["grads"]  # they move from step to step
        self._native = native
        self._tables = {
            "count": len(batch.params),
            "starts": Table([0, *itertools.accumulate(map(Tensor.numel, batch.params))]),
            **{name: _addresses(column) for name, column in columns.items()},
            "param_dtype": DTYPE_CODES[batch.params[0].dtype],
            "grad_dtype": DTYPE_CODES[batch.grads[0].dtype],
        }

    @staticmethod
    def guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Any]], bool]:
        return _headers.guard(tensors) or UpdateKernel.guard(tensors)

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        result = torch.empty((), dtype=torch.float64, device="cpu")
        sizes = {name: self._tables[name] for name in ("count", "starts", "grad_dtype")}
        self._native.adam_sum_squares(grads=_addresses(batch.grads), result=result, **sizes)()
        return result

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        getattr(self._native, self._entry)(
            grads=_addresses(batch.grads),
            lr=float(config.lr),
            beta1=config.beta1,
            beta2=config.beta2,
            eps=config.eps,
            l2=config.l2,
            decay=config.decay,
            grad_factor=config.sign * (1.0 if grad_factor is None else float(grad_factor)),
            **self._tables,
        )()


class NativeLeanAdamW(NativeAdam):
    _entry = "lean_adamw"
