"""Sorting Adam's tensors into batches that kernels can take, once rather than at every step."""

from __future__ import annotations

import functools
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_accel.ops._adam_contract import ADAM, AdamKernel, AdamTensors, KernelFactory, Offload
from ds_accel.ops._adam_validation import validate
from ds_accel.ops._layout import (
    address_of,
    any_freed,
    is_dense,
    layout_guard,
    lies_like,
    version_representatives,
)


@dataclass
class Launch:
    """One kernel with its batch, for one step."""

    kernel: AdamKernel
    batch: AdamTensors
    tag: Any
    copy_back: list[tuple[Tensor, Tensor]]


@dataclass
class _Bucket:
    indices: list[int]
    tag: Any
    make_kernel: KernelFactory
    kernel: AdamKernel | None  # None where tensors are staged, since copies move at every step


class AdamPlan:
    """Valid for as long as `fits` says so. Holds addresses but no tensors, so it pins no memory."""

    def __init__(
        self,
        tensors: AdamTensors,
        names: Sequence[str] = (),
        tags: Sequence[Any] = (),
        offload: Offload | None = None,
    ) -> None:
        """`names` are for errors. Parameters with different `tags` never share a launch."""
        count = len(tensors.params)
        validate(tensors, names or [f"parameter {i}" for i in range(count)], offload is not None)
        tags = tags or [()] * count
        self.tags = {tag: param.device for tag, param in zip(tags, tensors.params, strict=True)}
        self._generation = ADAM.generation
        self._lengths = list(map(len, tensors))
        self._same_layout = layout_guard([*tensors.params, *_shaped_state(tensors), *tensors.grads])
        state = [*_shaped_state(tensors), *tensors.steps]
        self._addresses = list(map(address_of, [*tensors.params, *state]))
        self._versioned = version_representatives(state)
        self.empty = [i for i, param in enumerate(tensors.params) if param.numel() == 0]

        alike: dict[tuple[torch.device, torch.dtype, torch.dtype, bool, Any], list[int]] = {}
        for index, (param, grad) in enumerate(zip(tensors.params, tensors.grads, strict=True)):
            if param.numel():
                direct = _is_direct(tensors, index)
                key = param.device, param.dtype.to_real(), grad.dtype.to_real(), direct, tags[index]
                alike.setdefault(key, []).append(index)
        self._buckets = []
        for (device, param_dtype, grad_dtype, direct, tag), indices in alike.items():
            home = torch.device("cpu") if offload else device
            _, make_kernel = ADAM.select(home, param_dtype, grad_dtype)
            if offload:
                make_kernel = functools.partial(offload, make_kernel)
            kernel = make_kernel(_pick(tensors, indices)) if direct else None
            self._buckets.append(_Bucket(indices, tag, make_kernel, kernel))

    def fits(self, tensors: AdamTensors) -> bool:
        shaped = [*tensors.params, *_shaped_state(tensors)]
        return (
            self._generation == ADAM.generation
            and list(map(len, tensors)) == self._lengths
            and self._same_layout(*shaped, *tensors.grads)
            and list(map(address_of, [*shaped, *tensors.steps])) == self._addresses
            and not any_freed(tensors.grads)
        )

    def mark_modified(self, tensors: AdamTensors, idle: Set[int]) -> None:
        """Tell autograd, which cannot see writes through raw pointers."""
        state = [*_shaped_state(tensors), *tensors.steps]
        params = (
            [p for i, p in enumerate(tensors.params) if i not in idle] if idle else tensors.params
        )
        torch.autograd.graph.increment_version([*params, *(state[i] for i in self._versioned)])

    def launches(self, tensors: AdamTensors, idle: Set[int]) -> list[Launch]:
        """The work for one step, leaving out the parameters at the `idle` positions."""
        launches = []
        for bucket in self._buckets:
            indices = [i for i in bucket.indices if i not in idle] if idle else bucket.indices
            if not indices:
                continue
            batch, copy_back = _pick(tensors, indices), list[tuple[Tensor, Tensor]]()
            if bucket.kernel is None:
                batch, copy_back = _stage(batch)
            whole = bucket.kernel if len(indices) == len(bucket.indices) else None
            launches.append(
                Launch(whole or bucket.make_kernel(batch), batch, bucket.tag, copy_back)
            )
        return launches


def _shaped_state(tensors: AdamTensors) -> list[Tensor]:
    masters = [master for master in tensors.masters if master is not None]
    return [*tensors.exp_avgs, *tensors.exp_avg_sqs, *tensors.max_exp_avg_sqs, *masters]


def _is_direct(tensors: AdamTensors, index: int) -> bool:
    param = tensors.params[index]
    entry = [column[index] for column in tensors._replace(steps=()) if column]
    return (
        not param.is_complex()
        and is_dense(param)
        and all(tensor is None or lies_like(tensor, param) for tensor in entry)
    )


def _pick(tensors: AdamTensors, indices: list[int]) -> AdamTensors:
    if tensors.masters and tensors.masters[indices[0]] is None:
        tensors = tensors._replace(masters=())
    if len(indices) == len(tensors.params):
        return tensors
    return AdamTensors._make([column[i] for i in indices] if column else () for column in tensors)


def _stage(batch: AdamTensors) -> tuple[AdamTensors, list[tuple[Tensor, Tensor]]]:
    """Real, dense stand-ins in one order. Only the tensors that need it are copied."""
    models = [p if is_dense(p) else torch.empty_like(p, device="meta") for p in batch.params]
    copy_back = []
    columns: dict[str, Any] = {}
    for name, column in batch._replace(steps=())._asdict().items():
        columns[name] = []
        for tensor, model in zip(column, models, strict=False):
            staged = tensor
            if not lies_like(tensor, model):
                staged = torch.empty_like(model, dtype=tensor.dtype, device=tensor.device)
                staged.copy_(tensor)
                if name != "grads":
                    copy_back.append((tensor, staged))
            columns[name].append(torch.view_as_real(staged) if staged.is_complex() else staged)
    return AdamTensors(**{**columns, "steps": batch.steps}), copy_back
