"""What DeepSpeed's FusedAdam and DeepSpeedCPUAdam call, on ds-accel's ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_accel import ops

_LONG_AGO = 1e15  # a step count at which bias correction has died away
_KEPT_PLANS = 256


class FusedAdamModule:
    """One for each optimizer, so that its plans go when it does."""

    def __init__(self) -> None:
        self._planned: dict[tuple[object, ...], tuple[ops.PlannedAdam, Tensor, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # plans hold addresses, which a copy must not inherit

    def multi_tensor_adam(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        mode: int,
        bias_correction: int,
        weight_decay: float,
    ) -> None:
        """As in DeepSpeed's kernels, `chunk_size` and `noop_flag` do not affect the result."""
        grads, params, firsts, seconds = tensor_lists
        config = _config(lr, beta1, beta2, eps, weight_decay, mode == 1)
        if any(param.dtype != torch.float32 for param in params) or not params or step < 1:
            tensors = ops.BareAdamTensors(params, grads, firsts, seconds)
            ops.bare_adam(tensors, config, int(step), bias_correction=bool(bias_correction))
            return
        planned, counts, steps = self._plan_for(params, firsts)
        counts.fill_(step - 1 if bias_correction else _LONG_AGO)
        planned.step(ops.AdamTensors(params, grads, firsts, seconds, steps), config)

    def _plan_for(
        self, params: Sequence[Tensor], firsts: Sequence[Tensor]
    ) -> tuple[ops.PlannedAdam, Tensor, Any]:
        key = params[0].device, len(params), firsts[0].data_ptr() if firsts else 0
        if key not in self._planned:
            if len(self._planned) >= _KEPT_PLANS:  # swapped state moves at every step
                self._planned.clear()
            counts = torch.zeros(len(params), dtype=torch.float32, device=params[0].device)
            self._planned[key] = ops.PlannedAdam(), counts, counts.unbind()
        return self._planned[key]


class CpuAdamModule:
    """Calls that it lacks, such as ZenFlow's, go to DeepSpeed's own module, which compiles."""

    def __init__(self) -> None:
        self._created: dict[int, tuple[Any, ...]] = {}

    def __reduce__(self) -> str:
        return "CPU_ADAM"

    def create_adam(
        self,
        optimizer_id: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        adamw_mode: bool,
        should_log: bool = False,
    ) -> int:
        _config(lr, beta1, beta2, eps, weight_decay, adamw_mode)
        self._created[optimizer_id] = lr, beta1, beta2, eps, weight_decay, adamw_mode
        if "_stock" in vars(self):
            self._stock.create_adam(optimizer_id, *self._created[optimizer_id], False)
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        if self._created.pop(optimizer_id, None) and "_stock" in vars(self):
            self._stock.destroy_adam(optimizer_id)
        return 0

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        return 64  # any cut gives the same bits; this one keeps pieces on whole cache lines

    # Each of these four takes the arguments of `_update`, then its own.

    def adam_update(self, *arguments: Any) -> int:
        return self._update(*arguments)

    def adam_update_scaled(self, *arguments: Any) -> int:
        return self._update(*arguments[:-1], grad_factor=float(arguments[-1]))

    def adam_update_scaled_copy(self, *arguments: Any) -> int:
        *common, scale, copy = arguments
        return self._update(*common, grad_factor=float(scale), bf16_copies=[copy])

    def adam_rollback(self, *arguments: Any) -> int:
        return self._update(*arguments, undo=True)

    def _update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        first: Tensor,
        second: Tensor,
        **options: Any,
    ) -> int:
        if optimizer_id not in self._created:
            raise ValueError(f"CPU Adam {optimizer_id} was never created, or has been destroyed")
        config = _config(lr, beta1, beta2, eps, weight_decay, self._created[optimizer_id][-1])
        # DeepSpeed pairs buffers by length, whatever their shapes.
        grad, first, second = (_shaped_like(param, tensor) for tensor in (grad, first, second))
        tensors = ops.BareAdamTensors([param], [grad], [first], [second])
        ops.bare_adam(tensors, config, int(step), bias_correction=bool(bias_correction), **options)
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stock, name)

    @functools.cached_property
    def _stock(self) -> Any:
        from deepspeed.ops.op_builder.cpu import CPUAdamBuilder

        module = CPUAdamBuilder().load()
        for optimizer_id, settings in self._created.items():
            module.create_adam(optimizer_id, *settings, False)
        return module


CPU_ADAM = CpuAdamModule()


def _shaped_like(param: Tensor, tensor: Tensor) -> Tensor:
    reshapes = tensor.numel() == param.numel() and tensor.is_contiguous()
    return tensor.view(param.shape) if tensor.shape != param.shape and reshapes else tensor


def _config(
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, adamw: bool
) -> ops.AdamConfig:
    return ops.AdamConfig(
        lr=float(lr),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(eps),
        weight_decay=float(weight_decay),
        decoupled=bool(adamw),
    )
