"""Room to grow, inside transformers' own DynamicCache."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from ds_infer import _state_cache
from ds_infer._decoder import Attention, Decoder

_GRAIN = 64  # tokens


class Slots(NamedTuple):
    """Where one layer's keys and values are written, and how many tokens came before slot 0."""

    keys: Tensor
    values: Tensor
    dropped: int


def _filled(index: int) -> property:
    """The used part of a buffer. A tensor assigned here is full, so it is never written."""

    def read(layer: PreallocatedCacheLayer) -> Any:
        buffer, length = layer.buffers[index], layer.lengths[index]
        if buffer is None or buffer.ndim != 4:
            return buffer
        return buffer[:, :, length - layer.needed_of(length) : length]

    def assign(layer: PreallocatedCacheLayer, tensor: Tensor | None) -> None:
        layer.buffers[index], layer.slots = tensor, None
        layer.lengths[index] = 0 if tensor is None or tensor.ndim != 4 else tensor.shape[2]

    return property(read, assign)


class PreallocatedCacheLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Whatever transformers does to a DynamicLayer's keys and values works on this too."""

    keys, values = _filled(0), _filled(1)
    buffers: list[Any]
    lengths: list[int]
    slots: Slots | None = None  # the buffers, if they are this layer's own to write

    @classmethod
    def like(cls, other: Any) -> PreallocatedCacheLayer:
        """It shares the other's tensors and has no room, so it moves before it writes."""
        layer = cls.__new__(cls)
        state = {name: v for name, v in vars(other).items() if name not in ("keys", "values")}
        vars(layer).update(state, buffers=[None, None], lengths=[0, 0])
        layer.keys, layer.values = other.keys, other.values
        return layer

    def __copy__(self) -> PreallocatedCacheLayer:
        return self.like(self)

    def get_seq_length(self) -> int:
        return self.lengths[0]

    def needed_of(self, length: int) -> int:
        """How many of the last `length` tokens a later one may see."""
        return length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.lengths[0]:
            with torch.inference_mode(False):
                self.buffers = [b.index_select(0, beam_idx.to(b.device)) for b in self.buffers]
            if self.slots is not None:
                self.slots = Slots(self.buffers[0], self.buffers[1], self.slots.dropped)

    def reserve(self, decoder: Decoder, attention: Attention, batch: int, tokens: int) -> Slots:
        """Slots that can take `tokens` more. They are the same object for as long as they last."""
        length, slots = self.lengths[0], self.slots
        kept = self.needed_of(length)
        wanted = kept + tokens + max(_GRAIN, (kept + tokens) // 4)
        # Far too much room is what a long prompt leaves in a layer with a window.
        if slots is not None and length and length + tokens <= slots.keys.shape[2] <= 4 * wanted:
            return slots
        grown = new_slots(
            decoder, attention, batch, -(-wanted // _GRAIN) * _GRAIN, self.get_seq_length() - kept
        )
        if kept:
            grown.keys[:, :, :kept], grown.values[:, :, :kept] = self.keys, self.values
        self.buffers, self.lengths, self.slots = [grown.keys, grown.values], [kept, kept], grown
        self.device, self.is_initialized = decoder.device, True
        return grown

    def advance(self, tokens: int) -> None:
        self.lengths = [self.lengths[0] + tokens] * 2


class PreallocatedWindowLayer(DynamicSlidingWindowLayer, PreallocatedCacheLayer):  # type: ignore[no-untyped-call]
    """It drops the tokens that have left its window whenever it runs out of room."""

    def needed_of(self, length: int) -> int:
        return length if self.record_past else min(length, self.sliding_window - 1)

    def advance(self, tokens: int) -> None:
        super().advance(tokens)
        self.cumulative_length += tokens


_PREALLOCATED: dict[type, type[PreallocatedCacheLayer]] = {
    **dict.fromkeys((DynamicLayer, PreallocatedCacheLayer), PreallocatedCacheLayer),
    **dict.fromkeys((DynamicSlidingWindowLayer, PreallocatedWindowLayer), PreallocatedWindowLayer),
}


def new_slots(
    decoder: Decoder, attention: Attention, batch: int, capacity: int, dropped: int = 0
) -> Slots:
    shape = batch, attention.kv_heads, capacity, attention.head_dim
    with torch.inference_mode(False):  # or they could not be written outside it
        keys, values = (
            torch.empty(shape, dtype=decoder.dtype, device=decoder.device) for _ in "kv"
        )
    return Slots(keys, values, dropped)


def adopt(cache: Any, decoder: Decoder, batch: int) -> int:
    """Makes the cache's layers preallocated, once they are known to fit. Returns their length."""
    kinds, count = set(map(type, getattr(cache, "layers", ()))), len(decoder.blocks)
    unknown = kinds - {*_PREALLOCATED, LinearAttentionLayer, DummyLayer}
    if type(cache) is not DynamicCache or cache.offloading or unknown:
        raise TypeError(
            f"the cache must be a DynamicCache with no offloading, not {type(cache).__name__}"
        )
    wanted: list[Any] = [DummyLayer] * count
    for indices, kind in ((decoder.keyed, DynamicLayer), (decoder.recurrent, LinearAttentionLayer)):
        for index in indices:
            wanted[index] = kind
    layers: list[Any] = list(cache.layers) or [kind() for kind in wanted]
    if len(layers) != count or not all(map(isinstance, layers, wanted)):
        raise ValueError(f"the cache does not have {count} layers of this model's kinds")
    lengths = {int(layers[index].get_seq_length()) for index in decoder.keyed | decoder.recurrent}
    if len(lengths) > 1:
        raise ValueError(f"the cache does not have {count} layers of one length")
    for index, attention in decoder.keyed.items():
        if not isinstance(layers[index], PreallocatedCacheLayer):
            layers[index] = _PREALLOCATED[type(layers[index])].like(layers[index])
        _check(layers[index], decoder, attention, batch)
    for index, mixer in decoder.recurrent.items():
        _state_cache.check(layers[index], mixer, batch)
    cache.layers[:] = layers
    return lengths.pop()


def _check(
    layer: PreallocatedCacheLayer, decoder: Decoder, attention: Attention, batch: int
) -> None:
    length, window, past = layer.lengths[0], attention.window, layer.get_seq_length()
    held = layer.needed_of(length)
    if length != layer.lengths[1] or held < (min(past, window - 1) if window else past):
        raise ValueError(
            f"a layer of the cache keeps only {held} of {past} tokens, and the model sees "
            "more; the config that the cache was made from has a sliding_window or an "
            "attention_chunk_size that the model does not use"
        )
    wanted = batch, attention.kv_heads, attention.head_dim, decoder.dtype, decoder.device
    for buffer in layer.buffers if length else ():
        shape = buffer.shape
        if (found := (*shape[:2], shape[3], buffer.dtype, buffer.device)) != wanted:
            raise ValueError(
                f"the cache's batch, heads, head_dim, dtype and device are {found}, not {wanted}"
            )
