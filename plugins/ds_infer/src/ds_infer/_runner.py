"""Running steps on transformers' caches, in which each sequence is one block."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_infer._cache import PreallocatedCacheLayer, Slots, new_slots
from ds_infer._decoder import Decoder
from ds_infer._kernels import Kernels, Program, without_autocast
from ds_infer._positions import Positions
from ds_infer._share import Share
from ds_infer._step import Buffers, Layout, Pages, Step, StepShape
from ds_infer._watch import Watch

_KEPT_TOKENS = 16  # a step of more is a prompt, whose buffers are large and are needed once


class _Rows:
    """The layout of the layers whose caches have one capacity, and have dropped as many tokens."""

    def __init__(self, like: Slots, tokens: int) -> None:
        (batch, _, capacity, _), self._dropped = like.keys.shape, like.dropped
        with torch.inference_mode(False):  # or they could not be written outside it
            count = torch.arange(max(batch + 1, tokens), device=like.keys.device).int()
            table, starts = count[:batch, None].contiguous(), count[: batch + 1] * tokens
            self._from_end = (table * capacity + count[:tokens] - tokens).flatten()
            self._positions = count.new_empty(batch, capacity)
            slots, lengths = torch.empty_like(self._from_end), count.new_empty(batch)
        self.layout = Layout(slots, table, starts, lengths, self._positions)

    def fill(self, key_positions: Tensor) -> None:
        length = key_positions.shape[1] - self._dropped
        torch.add(self._from_end, length, out=self.layout.slots)
        self.layout.lengths.fill_(length)
        self._positions[:, :length] = key_positions[:, self._dropped :]


class _BoundStep:
    """It holds for as long as the cache stays in these slots."""

    def __init__(
        self, step: Step, slots: Sequence[Slots], kernels: Kernels, captures: bool
    ) -> None:
        self.step, self.slots = step, slots
        kinds = [(each.keys.shape[2], each.dropped) for each in slots]
        tokens, examples = (
            step.shape.rows // len(slots[0].keys),
            dict(zip(kinds, slots, strict=True)),
        )
        self.rows = {kind: _Rows(like, tokens) for kind, like in examples.items()}
        pages = [
            Pages(each.keys, each.values, self.rows[kind].layout)
            for each, kind in zip(slots, kinds, strict=True)
        ]
        self.run = Program(step.calls(pages), step.shape.rows, kernels, captures)


class Runner:
    """Each cache has its own step, so threads that decode at once share no buffer."""

    def __init__(self, decoder: Decoder, watch: Watch, share: Share, captures: bool) -> None:
        self.decoder, self._watch, self._share, self._captures = decoder, watch, share, captures
        self._kernels = Kernels(decoder.device, decoder.dtype)
        self._kept: weakref.WeakKeyDictionary[Any, _BoundStep] = weakref.WeakKeyDictionary()

    def is_current(self) -> bool:
        return self._watch.sees_no_edit() and self._kernels.are_current()

    def run(
        self, embedded: Tensor, positions: Positions, cache: Any, keeps_history: bool
    ) -> list[Tensor]:
        """Each block's input if `keeps_history`, and then the last hidden state.

        `cache` is None, or has been adopted.
        """
        (batch, tokens, _), (of_keys, rotations, query_scales) = embedded.shape, positions
        rotary_dims = tuple(cos.shape[-1] for cos, _ in rotations)
        shape = StepShape(batch * tokens, rotary_dims, query_scales is not None, keeps_history)
        layers: list[PreallocatedCacheLayer] = [] if cache is None else cache.layers
        slots = [layer.reserve(self.decoder, batch, tokens) for layer in layers]
        slots = slots or [new_slots(self.decoder, batch, tokens)] * len(self.decoder.blocks)
        bound = self._bound(None if cache is None else self._kept.pop(cache, None), shape, slots)

        step = bound.step
        step.residual.view(embedded.shape).copy_(embedded)
        if query_scales is not None:
            step.query_scales.view(batch, tokens).copy_(query_scales)
        for rows in bound.rows.values():
            rows.fill(of_keys)
        for buffer, (cos, sin) in zip(step.rotations, rotations, strict=True):
            buffer = buffer.view(2, batch, tokens, -1)
            buffer[0], buffer[1] = cos, sin
        with without_autocast(self.decoder.device):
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
            buffers = Buffers(self.decoder.device, shape.rows)
            step = Step(self.decoder, self._kernels, self._share, shape, buffers)
        elif all(map(operator.is_, kept.slots, slots)):
            return kept
        else:
            step = kept.step
        return _BoundStep(step, slots, self._kernels, self._captures)
