"""Running steps on transformers' caches, in which each sequence is one block."""

from __future__ import annotations

import operator
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_infer import _state_cache
from ds_infer._cache import Slots, new_slots
from ds_infer._decoder import Decoder
from ds_infer._inputs import Embedded
from ds_infer._kernels import Kernels, Program, without_autocast
from ds_infer._positions import Positions
from ds_infer._share import Share
from ds_infer._step import Step, StepShape
from ds_infer._step.caches import Caches, Kept, Layout, Pages, States
from ds_infer._step.workspace import Buffers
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


class _Memory(NamedTuple):
    """Where each block's cache lies."""

    slots: dict[int, Slots]
    pools: dict[int, list[Tensor]]

    def is_same(self, other: _Memory) -> bool:
        own, theirs = ([*each.slots.values(), *each.pools.values()] for each in (self, other))
        return all(map(operator.is_, own, theirs))


class _BoundStep:
    """It holds for as long as the cache stays in this memory, if the states see no padding."""

    def __init__(self, step: Step, memory: _Memory, real: Tensor, recorded: int) -> None:
        self.step, self.memory, self.caches = step, memory, Caches()
        self.rows: dict[tuple[int, int], _Rows] = {}
        for index, each in memory.slots.items():
            if (kind := (each.keys.shape[2], each.dropped)) not in self.rows:
                self.rows[kind] = _Rows(each, real.shape[1])
            self.caches[index] = Pages(each.keys, each.values, self.rows[kind].layout)
        self.is_padded = bool(memory.pools) and not real.all()
        if memory.pools:
            sequences, order = _state_cache.describe(real, recorded)
            for index, pools in memory.pools.items():
                self.caches[index] = States(pools, sequences, order if self.is_padded else None)
        self.run: Program | None = None


class Runner:
    """Each cache has its own step, so threads that decode at once share no buffer."""

    def __init__(self, decoder: Decoder, watch: Watch, share: Share, captures: bool) -> None:
        self.decoder, self._watch, self._share, self._captures = decoder, watch, share, captures
        self._kernels = Kernels(decoder.device, decoder.dtype)
        self._kept: weakref.WeakKeyDictionary[Any, _BoundStep] = weakref.WeakKeyDictionary()

    def is_current(self) -> bool:
        return self._watch.sees_no_edit() and self._kernels.are_current()

    def run(
        self,
        embedded: Embedded,
        positions: Positions,
        cache: Any,
        keeps_history: bool,
        is_last_enough: bool,
    ) -> list[Tensor]:
        """Each block's input if `keeps_history`, and then the last hidden state.

        `cache` is None, or has been adopted. With `is_last_enough`, that may be the last token's.
        """
        decoder, (of_keys, rotations, query_scales) = self.decoder, positions
        batch, tokens, _ = embedded.tokens.shape
        rotary_dims = tuple(cos.shape[-1] for cos, _ in rotations)
        shape = StepShape(batch * tokens, rotary_dims, query_scales is not None, keeps_history)
        layers: list[Any] = [None] * len(decoder.blocks) if cache is None else cache.layers
        first = layers[min(decoder.recurrent)] if decoder.recurrent else None
        recorded = _state_cache.recorded_tokens(first, decoder, tokens)
        memory = self._reserve(layers, batch, tokens, recorded)
        earlier = None if cache is None else self._kept.pop(cache, None)
        bound = self._bound(earlier, shape, memory, of_keys[:, -tokens:], recorded)
        narrows = is_last_enough and tokens > 1 and decoder.tail < len(decoder.blocks)
        narrows &= not keeps_history
        if bound.run is None or narrows:
            starts = torch.arange(batch + 1, dtype=torch.int32, device=decoder.device)
            kept = Kept(starts[1:] * tokens - 1, starts) if narrows else None
            calls = bound.step.calls(bound.caches, kept)
            bound.run = Program(calls, shape.rows, self._kernels, self._captures)

        step = bound.step
        step.residual.view(embedded.tokens.shape).copy_(embedded.tokens)
        if embedded.by_layer is not None:
            step.layer_embeddings.view(embedded.by_layer.shape).copy_(embedded.by_layer)
        if query_scales is not None:
            step.query_scales.view(batch, tokens).copy_(query_scales)
        for rows in bound.rows.values():
            rows.fill(of_keys)
        for buffer, (cos, sin) in zip(step.rotations, rotations, strict=True):
            buffer = buffer.view(2, batch, tokens, -1)
            buffer[0], buffer[1] = cos, sin
        with without_autocast(decoder.device):
            bound.run()

        if cache is not None:  # only now, so that a pass that fails leaves the keys as they were
            for index in memory.slots:
                layers[index].advance(tokens)
            for index, pools in memory.pools.items():
                _state_cache.advance(layers[index], pools, tokens, recorded)
        if narrows:
            return [step.normed[:batch, None]]
        states = [state.view(embedded.tokens.shape) for state in (*step.history, step.normed)]
        if cache is None or tokens > _KEPT_TOKENS:
            return states
        states = [state.clone() for state in states]
        self._kept[cache] = bound
        return states

    def _reserve(self, layers: list[Any], batch: int, tokens: int, recorded: int) -> _Memory:
        decoder, slots = self.decoder, {}
        # With no cache, blocks take turns in the same memory, unless a later one needs theirs.
        lenders, scratch = {block.lender for block in decoder.blocks}, dict[object, Slots]()
        for index, attention in decoder.keyed.items():
            kind = index if index in lenders else (attention.kv_heads, attention.head_dim)
            if layers[index] is not None:
                scratch[kind] = layers[index].reserve(decoder, attention, batch, tokens)
            elif kind not in scratch:
                scratch[kind] = new_slots(decoder, attention, batch, tokens)
            slots[index] = scratch[kind]
        pools = {
            index: _state_cache.reserve(layers[index], mixer, batch, recorded)
            for index, mixer in decoder.recurrent.items()
        }
        return _Memory(slots, pools)

    def _bound(
        self,
        kept: _BoundStep | None,
        shape: StepShape,
        memory: _Memory,
        places: Tensor,
        recorded: int,
    ) -> _BoundStep:
        if kept is None or kept.step.shape != shape:
            buffers = Buffers(self.decoder.device, shape.rows)
            step = Step(self.decoder, self._kernels, self._share, shape, buffers)
        else:
            step, is_padded = kept.step, bool(memory.pools) and int(places.min()) < 0
            if kept.memory.is_same(memory) and not (is_padded or kept.is_padded):
                return kept
        return _BoundStep(step, memory, places >= 0, recorded)
