"""Room to grow, inside transformers' own DynamicCache."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_GRAIN = 64  # tokens


def _filled(index: int) -> property:
    """The used part of a buffer. A tensor assigned here is full, so it is never written."""

    def read(layer: RoomyLayer) -> Any:
        buffer, length = layer.buffers[index], layer.lengths[index]
        return buffer if buffer is None or buffer.ndim != 4 else buffer[:, :, :length]

    def assign(layer: RoomyLayer, tensor: Tensor | None) -> None:
        layer.buffers[index] = tensor
        layer.lengths[index] = 0 if tensor is None or tensor.ndim != 4 else tensor.shape[2]

    return property(read, assign)


class RoomyLayer(DynamicLayer):
    """Whatever transformers does to a DynamicLayer's keys and values works on this too."""

    keys, values = _filled(0), _filled(1)

    def __init__(self, keys: Tensor | None = None, values: Tensor | None = None) -> None:
        self.buffers: list[Any] = [None, None]
        self.lengths = [0, 0]
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = keys, values

    def __copy__(self) -> RoomyLayer:
        return _roomy(self)  # which has no room, so it moves before it writes

    def get_seq_length(self) -> int:
        return self.lengths[0]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.lengths[0]:
            self.buffers = [b.index_select(0, beam_idx.to(b.device)) for b in self.buffers]

    def with_room(self, query: Tensor) -> list[Tensor]:
        """Buffers that can take as many more tokens as `query` has."""
        batch, heads, tokens, width = query.shape
        length = self.lengths[0]
        if length and self.buffers[0].shape[2] == self.buffers[1].shape[2] >= length + tokens:
            return self.buffers
        needed = length + tokens
        capacity = -(-(needed + max(_GRAIN, needed // 4)) // _GRAIN) * _GRAIN
        grown = [query.new_empty(batch, heads, capacity, width) for _ in range(2)]
        for new, old in zip(grown, self.buffers, strict=True):
            if length:
                new[:, :, :length] = old[:, :, :length]
        self.buffers, self.device, self.is_initialized = grown, query.device, True
        return grown


def adopt(cache: Any, count: int, shape: tuple[int, int, int], like: Tensor) -> list[RoomyLayer]:
    """The cache's layers, made roomy. `shape` is batch, heads and head width."""
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    if type(cache) is not DynamicCache or cache.offloading or kinds - {DynamicLayer, RoomyLayer}:
        raise TypeError(
            f"the cache must be a DynamicCache with no offloading, not {type(cache).__name__}"
        )
    layers = [
        layer if isinstance(layer, RoomyLayer) else _roomy(layer)
        for layer in cache.layers or [DynamicLayer() for _ in range(count)]  # type: ignore[no-untyped-call]
    ]
    if len(layers) != count or any(layer.lengths != [layers[0].lengths[0]] * 2 for layer in layers):
        raise ValueError(f"the cache does not have {count} layers of one length")
    wanted = (*shape, like.dtype, like.device)
    for buffer in (buffer for layer in layers if layer.lengths[0] for buffer in layer.buffers):
        batch, heads, _, width = buffer.shape
        if (found := (batch, heads, width, buffer.dtype, buffer.device)) != wanted:
            raise ValueError(
                f"the cache's batch, heads, width, dtype and device are {found}, not {wanted}"
            )
    cache.layers[:] = layers
    return layers


def _roomy(plain: Any) -> RoomyLayer:
    layer = RoomyLayer(plain.keys, plain.values)
    if plain.is_initialized:
        layer.is_initialized, layer.device = True, plain.device
    return layer
