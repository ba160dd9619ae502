"""Running steps, and keeping each cache's step from one token to the next."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ds_accel
from ds_infer._cache import PreallocatedCacheLayer, Slots, new_slots
from ds_infer._decoder import Decoder
from ds_infer._kernels import Call, Kernels, chained
from ds_infer._share import Share
from ds_infer._step import Step, StepShape
from ds_infer._watch import Watch

_KEPT_TOKENS = 16  # a step of more is a prompt, whose buffers are large and are needed once
_CHAINED_ROWS = 128  # a chain cannot be interrupted, and gains nothing on long calls
_EAGER_RUNS = 2  # before a capture: they compile the kernels, and show that the binding lasts
_READ_ON_THE_HOST = ("rotate_and_cache", "grouped_attention", "gated_experts")  # by references


class _BoundStep:
    def __init__(self, step: Step, slots: Sequence[Slots]) -> None:
        self.step, self.slots, self.runs = step, slots, 0
        self.calls = list(step.calls(slots))
        if step.shape.batch * step.shape.tokens <= _CHAINED_ROWS:
            self.calls = chained(self.calls)

    def run(self) -> None:
        for call in self.calls:
            call()
        self.runs += 1

    def capture(self) -> None:
        accelerator = ds_accel.get_accelerator()
        graph = accelerator.create_graph()
        with accelerator.capture_graph(graph):
            self.run()
        self._captured: list[Call] = self.calls  # they own memory that the graph uses
        self.calls = [partial(accelerator.replay_graph, graph)]


class Runner:
    """Each cache has its own step, so threads that decode at once share no buffer."""

    def __init__(self, decoder: Decoder, watch: Watch, share: Share, captures: bool) -> None:
        self.decoder, self._watch, self._share, self._captures = decoder, watch, share, captures
        self._kernels = Kernels(decoder.device, decoder.dtype)
        self._kept: weakref.WeakKeyDictionary[Any, _BoundStep] = weakref.WeakKeyDictionary()
        self._has_autocast = torch.amp.is_autocast_available(decoder.device.type)

    def is_current(self) -> bool:
        return self._watch.sees_no_edit() and self._kernels.are_current()

    def run(
        self,
        embedded: Tensor,
        positions: Tensor,
        rotations: Sequence[tuple[Tensor, Tensor]],
        cache: Any,
        keeps_history: bool,
    ) -> list[Tensor]:
        """Each block's input if `keeps_history`, and then the last hidden state.

        `cache` is None, or has been adopted.
        """
        (batch, tokens, _), length = embedded.shape, positions.shape[1]
        shape = StepShape(batch, tokens, tuple(c.shape[-1] for c, _ in rotations), keeps_history)
        layers: list[PreallocatedCacheLayer] = [] if cache is None else cache.layers
        slots = [layer.reserve(self.decoder, batch, tokens) for layer in layers]
        slots = slots or [new_slots(self.decoder, batch, tokens)] * len(self.decoder.blocks)
        bound = self._bound(None if cache is None else self._kept.pop(cache, None), shape, slots)
        step = bound.step
        step.residual.view(embedded.shape).copy_(embedded)
        step.past.fill_(length - tokens)
        step.positions[:, :length] = positions
        for buffer, (cos, sin) in zip(step.rotations, rotations, strict=True):
            buffer[0], buffer[1] = cos, sin
        with self._without_autocast():
            if self._captures and bound.runs == _EAGER_RUNS:
                self._check_capturable()
                bound.capture()
            bound.run()
        for layer in layers:  # only now, so that a pass that fails leaves the cache as it was
            layer.advance(tokens)
        states = [state.view(embedded.shape) for state in (*step.history, step.normed)]
        if cache is None or tokens > _KEPT_TOKENS:
            return states
        states = [state.clone() for state in states]
        self._kept[cache] = bound
        return states

    def _bound(self, kept: _BoundStep | None, shape: StepShape, slots: list[Slots]) -> _BoundStep:
        if kept is None or kept.step.shape != shape:
            return _BoundStep(Step(self.decoder, self._kernels, self._share, shape), slots)
        has_stayed = all(map(operator.is_, kept.slots, slots))
        return kept if has_stayed else _BoundStep(kept.step, slots)

    def _check_capturable(self) -> None:
        for op, kernel in self._kernels.names.items():
            if op.startswith(_READ_ON_THE_HOST) and kernel == "reference":
                raise ValueError(f"capture_graph needs a kernel for {op}; it runs on the reference")

    def _without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """It would lower the precision of a kernel that is made of torch's operators."""
        device_type = self.decoder.device.type
        if self._has_autocast and torch.is_autocast_enabled(device_type):
            return torch.autocast(device_type, enabled=False)
        return contextlib.nullcontext()
