"""Optimizers whose master weights and state live in host memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import ds_accel
from ds_accel import Accelerator
from ds_accel.optim import FusedAdam, FusedOptimizer, KernelMaker, UpdateKernel, UpdateRule
from ds_accel.tensors import add_one, widest_float
from ds_train import _internals
from ds_train._lean.optimizer import LeanAdamW

_SLOTS = 2  # the host updates one bucket while the device empties and refills the other


class Offloaded(FusedOptimizer):
    """A mixin: the host's kernel does the step, whatever the model's device.

    Weights and gradients pass through two pinned buckets of `bucket_size` elements. `accelerator`
    drives the parameters' device, and is the selected one by default.
    """

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        bucket_size: int = 2**24,
        accelerator: Accelerator | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(bucket_size, bool) or not isinstance(bucket_size, int) or bucket_size < 1:
            raise ValueError(f"bucket_size must be a positive whole number, not {bucket_size!r}")
        self._buffers = OffloadBuffers(accelerator, bucket_size)
        super().__init__(params, *args, **kwargs)

    def offload_kernel(self) -> OffloadBuffers:
        return self._buffers

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "_buffers": OffloadBuffers(None, self._buffers.bucket_size),
        }


class CPUAdam(Offloaded, FusedAdam):
    """`FusedAdam` with its state on the host. It also takes `bucket_size` and `accelerator`."""


class CPULeanAdamW(Offloaded, LeanAdamW):
    """`LeanAdamW` with its state on the host. It also takes `bucket_size` and `accelerator`."""


class OffloadBuffers:
    """The streams and pinned memory that all of an optimizer's batches share."""

    def __init__(self, accelerator: Accelerator | None, bucket_size: int) -> None:
        self._accelerator = accelerator
        self.bucket_size = bucket_size
        self.streams: dict[torch.device, tuple[Any, Any]] = {}
        self._pinned: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    def __call__(self, host_kernel: KernelMaker, batch: Any) -> UpdateKernel:
        device = batch.params[0].device
        accelerator = self._accelerator or ds_accel.get_accelerator(
            "cpu" if device.type == "cpu" else None
        )
        if device.type == "cpu" and (
            accelerator.device_type != "cpu" or accelerator.is_synchronized_device()
        ):
            return host_kernel(batch)  # already home: nothing to copy
        if device.type != accelerator.device_type:
            raise ValueError(f"a parameter is on {device}, which {accelerator.name} does not drive")
        return _StreamedKernel(self, accelerator, host_kernel)

    def slots(self, accelerator: Accelerator, role: str, like: Tensor, size: int) -> Tensor:
        """Each device has its own, since nothing orders one's copies after another's."""
        key = _, _, dtype = role, like.device, like.dtype
        slots = self._pinned.get(key)
        if slots is None or slots.shape[1] < size:
            slots = accelerator.pin_memory(torch.empty(_SLOTS, size, dtype=dtype, device="cpu"))
            self._pinned[key] = slots
        return slots


class _Piece(NamedTuple):
    """A run of one parameter's elements, and where it lies in its bucket."""

    param: int
    source: slice
    place: slice


class _StreamedKernel(UpdateKernel):
    def __init__(
        self, buffers: OffloadBuffers, accelerator: Accelerator, host_kernel: KernelMaker
    ) -> None:
        self._buffers, self._accelerator, self._host_kernel = buffers, accelerator, host_kernel

    def sum_squares(self, batch: Any) -> Tensor:
        dtype = torch.promote_types(batch.grads[0].dtype, torch.float32)
        norms = torch.stack(_internals.norms(batch.grads, dtype))
        return norms.to(widest_float(norms.device)).square().sum()

    def update(self, batch: Any, config: Any, grad_factor: Tensor | None) -> None:
        factor = None if grad_factor is None else grad_factor.cpu()
        if factor is not None and math.isnan(factor):
            return
        accelerator, device = self._accelerator, batch.params[0].device
        before = accelerator.current_device()
        if device.index not in (None, before):
            accelerator.set_device(device.index)
        try:
            self._stream(batch, config, factor)
        finally:
            if device.index not in (None, before):
                accelerator.set_device(before)
        add_one(batch.steps)

    def _stream(self, batch: Any, config: Any, factor: Tensor | None) -> None:
        accelerator, buffers, device = self._accelerator, self._buffers, batch.params[0].device
        rule, sizes = self._host_kernel.rule, [param.numel() for param in batch.params]
        buckets = list(_buckets(sizes, max(buffers.bucket_size, rule.alignment), rule.alignment))
        size = max(bucket[-1].place.stop for bucket in buckets)
        weights = buffers.slots(accelerator, "weights", batch.params[0], size)
        grads = buffers.slots(accelerator, "grads", batch.grads[0], size)
        if device not in buffers.streams:
            buffers.streams[device] = accelerator.Stream(), accelerator.Stream()
        down, up = buffers.streams[device]
        compute, throttle = accelerator.current_stream(), accelerator.throttle(_SLOTS)
        overlaps = accelerator.supports_async_host_copies()

        def fetch(number: int) -> Any:
            slot = number % _SLOTS
            with accelerator.stream(down):
                # The first waits for the gradients; the others for their slot to be emptied.
                accelerator.wait_for(up if number else compute)
                for piece in buckets[number]:
                    # The weights come too, so that one written by the user replaces its master.
                    for slots, column in ((weights, batch.params), (grads, batch.grads)):
                        slots[slot, piece.place].copy_(_run(column, piece), non_blocking=overlaps)
                arrival = accelerator.Event()
                arrival.record()
            return arrival

        arrivals = [fetch(0)]
        for number, bucket in enumerate(buckets):
            if number + 1 < len(buckets):
                arrivals.append(fetch(number + 1))
            arrivals.pop(0).synchronize()
            part = _on_host(rule, batch, bucket, weights[number % _SLOTS], grads[number % _SLOTS])
            self._host_kernel(part).update(part, config, factor)
            with accelerator.stream(up), throttle:
                for piece, updated in zip(bucket, part.params, strict=True):
                    _run(batch.params, piece).copy_(updated, non_blocking=overlaps)
        accelerator.wait_for(up)


def _buckets(sizes: list[int], capacity: int, alignment: int) -> Iterator[list[_Piece]]:
    bucket: list[_Piece] = []
    used = 0
    for param, size in enumerate(sizes):
        start = 0
        while start < size:
            room = capacity - used
            length = size - start if size - start <= room else room - room % alignment
            if length:
                piece = _Piece(param, slice(start, start + length), slice(used, used + length))
                bucket.append(piece)
            start, used = start + length, used + length
            if start < size or used == capacity:
                yield bucket
                bucket, used = [], 0
    if bucket:
        yield bucket


def _run(column: Any, piece: _Piece, block: int = 1) -> Tensor:
    tensor: Tensor = column[piece.param]
    flat = tensor.as_strided([tensor.numel()], [1])  # a batch is dense
    return flat[piece.source.start // block : -(-piece.source.stop // block)]


def _on_host(
    rule: UpdateRule, batch: Any, bucket: list[_Piece], weights: Tensor, grads: Tensor
) -> Any:
    state = {
        f"{key}s": [_run(getattr(batch, f"{key}s"), piece, kind.block or 1) for piece in bucket]
        for key, kind in rule.layout(batch.params[0]).items()
    }
    return batch._replace(
        params=[weights[piece.place] for piece in bucket],
        grads=[grads[piece.place] for piece in bucket],
        # Copies, since a parameter that spans buckets must count its step only once.
        steps=[batch.steps[piece.param].clone() for piece in bucket],
        **state,
    )
