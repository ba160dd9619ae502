"""Adam whose master weights and state live in host memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import ds_accel
from ds_accel import Accelerator
from ds_accel.ops import AdamConfig, AdamKernel, AdamTensors, KernelFactory
from ds_accel.optim import FusedAdam

_SLOTS = 2  # the host updates one bucket while the device empties and refills the other


class CPUAdam(FusedAdam):
    """`FusedAdam`, with its arguments, stepped by the host's kernel whatever the model's device.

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
        self._ferry = _Ferry(accelerator, bucket_size)
        super().__init__(params, *args, **kwargs)

    def offload_kernel(self) -> _Ferry:
        return self._ferry

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ferry": _Ferry(None, self._ferry.bucket_size)}


class _Ferry:
    """The streams and pinned memory that all of an optimizer's batches share."""

    def __init__(self, accelerator: Accelerator | None, bucket_size: int) -> None:
        self._accelerator = accelerator
        self.bucket_size = bucket_size
        self.streams: dict[torch.device, tuple[Any, Any]] = {}
        self._pinned: dict[tuple[str, torch.dtype], Tensor] = {}

    def __call__(self, host_kernel: KernelFactory, batch: AdamTensors) -> AdamKernel:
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
        return _StreamedAdam(self, accelerator, host_kernel)

    def slots(self, accelerator: Accelerator, role: str, dtype: torch.dtype, size: int) -> Tensor:
        slots = self._pinned.get((role, dtype))
        if slots is None or slots.shape[1] < size:
            slots = accelerator.pin_memory(torch.empty(_SLOTS, size, dtype=dtype, device="cpu"))
            self._pinned[role, dtype] = slots
        return slots


class _Piece(NamedTuple):
    """A run of one parameter's elements, and where it lies in its bucket."""

    param: int
    source: slice
    place: slice


class _StreamedAdam(AdamKernel):
    def __init__(self, ferry: _Ferry, accelerator: Accelerator, host_kernel: KernelFactory) -> None:
        self._ferry, self._accelerator, self._host_kernel = ferry, accelerator, host_kernel

    def sum_squares(self, batch: AdamTensors) -> Tensor:
        norms = torch.stack(torch._foreach_norm(list(batch.grads), 2, dtype=_norm_dtype(batch)))
        return norms.double().square().sum()

    def update(self, batch: AdamTensors, config: AdamConfig, grad_factor: Tensor | None) -> None:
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
        torch._foreach_add_(list(batch.steps), 1)

    def _stream(self, batch: AdamTensors, config: AdamConfig, factor: Tensor | None) -> None:
        accelerator, ferry, device = self._accelerator, self._ferry, batch.params[0].device
        buckets = list(_buckets([param.numel() for param in batch.params], ferry.bucket_size))
        size = buckets[0][-1].place.stop
        weights = ferry.slots(accelerator, "weights", batch.params[0].dtype, size)
        grads = ferry.slots(accelerator, "grads", batch.grads[0].dtype, size)
        if device not in ferry.streams:
            ferry.streams[device] = accelerator.Stream(), accelerator.Stream()
        down, up = ferry.streams[device]
        compute, throttle = accelerator.current_stream(), accelerator.throttle(_SLOTS)

        def fetch(number: int) -> Any:
            slot = number % _SLOTS
            with accelerator.stream(down):
                # The first waits for the gradients; the others for their slot to be emptied.
                accelerator.wait_for(up if number else compute)
                for piece in buckets[number]:
                    # The weights come too, so that one written by the user replaces its master.
                    for slots, column in ((weights, batch.params), (grads, batch.grads)):
                        slots[slot, piece.place].copy_(_run(column, piece), non_blocking=True)
                arrival = accelerator.Event()
                arrival.record()
            return arrival

        arrivals = [fetch(0)]
        for number, bucket in enumerate(buckets):
            if number + 1 < len(buckets):
                arrivals.append(fetch(number + 1))
            arrivals.pop(0).synchronize()
            part = _on_host(batch, bucket, weights[number % _SLOTS], grads[number % _SLOTS])
            self._host_kernel(part).update(part, config, factor)
            with accelerator.stream(up), throttle:
                for piece, updated in zip(bucket, part.params, strict=True):
                    _run(batch.params, piece).copy_(updated, non_blocking=True)
        accelerator.wait_for(up)


def _norm_dtype(batch: AdamTensors) -> torch.dtype:
    return torch.promote_types(batch.grads[0].dtype, torch.float32)


def _buckets(sizes: list[int], capacity: int) -> Iterator[list[_Piece]]:
    bucket: list[_Piece] = []
    used = 0
    for param, size in enumerate(sizes):
        start = 0
        while start < size:
            length = min(size - start, capacity - used)
            bucket.append(_Piece(param, slice(start, start + length), slice(used, used + length)))
            start, used = start + length, used + length
            if used == capacity:
                yield bucket
                bucket, used = [], 0
    if bucket:
        yield bucket


def _run(column: Any, piece: _Piece) -> Tensor:
    tensor: Tensor = column[piece.param]
    return tensor.as_strided([tensor.numel()], [1])[piece.source]  # a batch is dense


def _on_host(
    batch: AdamTensors, bucket: list[_Piece], weights: Tensor, grads: Tensor
) -> AdamTensors:
    def runs(column: Any) -> list[Tensor]:
        return [_run(column, piece) for piece in bucket] if column else []

    return AdamTensors(
        [weights[piece.place] for piece in bucket],
        [grads[piece.place] for piece in bucket],
        runs(batch.exp_avgs),
        runs(batch.exp_avg_sqs),
        # Copies, since a parameter that spans buckets must count its step only once.
        [batch.steps[piece.param].clone() for piece in bucket],
        runs(batch.masters),
        runs(batch.max_exp_avg_sqs),
    )
