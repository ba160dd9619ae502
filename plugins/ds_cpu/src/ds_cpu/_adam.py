"""The native Adam kernels. `adam` takes every tensor of a batch in one call."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_accel.ops import AdamConfig, AdamKernel, AdamScalars, AdamTensors
from ds_cpu import _library
from ds_cpu._native import DTYPE_CODES, function

_STATE_COLUMNS = ("masters", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps")


class Batch(ctypes.Structure):
    """`ds_adam_batch` in adam.c."""

    _fields_ = (
        ("count", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("starts", "params", "grads", *_STATE_COLUMNS)),
        ("param_dtype", ctypes.c_int64),
        ("grad_dtype", ctypes.c_int64),
    )


def pack_config(config: AdamConfig, grad_factor: float) -> array[float]:
    """`ds_adam_config` in adam.c."""
    moments = config.beta1, config.beta2, config.eps
    return array(
        "d", [float(config.lr), *moments, config.l2, config.decay, config.sign * grad_factor]
    )


class NativeAdam(AdamKernel):
    def __init__(self, variant: str, batch: AdamTensors) -> None:
        self._kernels = _library.kernels(variant)
        self._tables: dict[str, array[int]] = {}
        self._batch = Batch(
            count=len(batch.params),
            param_dtype=DTYPE_CODES[batch.params[0].dtype],
            grad_dtype=DTYPE_CODES[batch.grads[0].dtype],
        )
        self._set("starts", list(itertools.accumulate(map(Tensor.numel, batch.params), initial=0)))
        for name in ("params", *_STATE_COLUMNS):
            self._set_addresses(name, getattr(batch, name))

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        self._set_addresses("grads", batch.grads)
        result = torch.empty((), dtype=torch.float64, device="cpu")
        self._call("ds_adam_sum_squares", result.data_ptr())
        return result

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
        self._set_addresses("grads", batch.grads)
        packed = pack_config(config, 1.0 if grad_factor is None else float(grad_factor))
        self._call("ds_adam_update", packed.buffer_info()[0])

    def _call(self, name: str, argument: int) -> None:
        batch = ctypes.addressof(self._batch)
        function(name, 4)(self._kernels, batch, argument, torch.get_num_threads())

    def _set_addresses(self, name: str, tensors: Sequence[Tensor]) -> None:
        self._set(name, list(map(Tensor.data_ptr, tensors)))

    def _set(self, name: str, values: list[int]) -> None:
        table = self._tables[name] = array("Q", values)
        setattr(self._batch, name, table.buffer_info()[0] if values else None)


def adam(variant: str) -> Any:
    return functools.partial(NativeAdam, variant)


def bare_adam(variant: str) -> Any:
    return functools.partial(_bare_adam, _library.kernels(variant))


def _bare_adam(
    kernels: int,
    param: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    copy: Tensor | None,
    scalars: AdamScalars,
    undo: bool,
) -> None:
    addresses = [0 if t is None else t.data_ptr() for t in (param, grad, first, second, copy)]
    run = struct.pack("8q", *addresses, DTYPE_CODES[param.dtype], DTYPE_CODES[first.dtype], undo)
    numbers = array("f", scalars).tobytes()
    function("ds_bare_adam", 5)(kernels, run, numbers, len(param), torch.get_num_threads())
