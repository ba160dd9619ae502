"""Attention over a paged cache through the fused attention, with no value read on the host.

The op takes a batch, so each sequence's queries are cut into tiles of one size, and each tile gets
its sequence's keys. Tiles of the mean size are at most twice as many as the sequences, whatever
their lengths. So the shapes follow from the operands' shapes alone.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ds_hpu._attention import HIDDEN, attend
from ds_hpu._lazy import mark_step

_MOST_ELEMENTS = 2**28  # of the keys and the bias of the tiles that run together


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    positions: Tensor | None,
    slopes: Tensor | None,
    out: Tensor,
) -> None:
    mark_step()  # or the steps of a long prompt, from which nothing is read, would be one graph
    (tokens, heads, head_dim), (blocks, kv_heads, block_size, _) = query.shape, keys.shape
    sequences, room = len(table), table.shape[1] * block_size
    size = math.ceil(tokens / sequences)
    tiles = (tokens + sequences * (size - 1)) // size
    # The bias has the queries' dtype, and 16 bits are too few for ALiBi's.
    dtype = query.dtype if query.dtype == torch.bfloat16 and slopes is None else torch.float32

    def count(stop: int) -> Tensor:
        return torch.arange(stop, device=query.device)

    firsts, ends, slots = starts[:-1].long(), starts[1:].long(), count(room)
    tile_counts = (ends - firsts + size - 1) // size
    tile_ends = tile_counts.cumsum(0)
    first_tiles = tile_ends - tile_counts

    def attend_tiles(tile: Tensor) -> Tensor:
        owner = _owners(tile, tile_ends)
        rows = (firsts[owner] + (tile - first_tiles[owner]) * size)[:, None] + count(size)
        own = (rows + (lengths - ends)[owner, None]).clamp(0, room - 1)  # each query's own key
        numbers = table[owner].long()
        exists = ((numbers >= 0) & (numbers < blocks)).repeat_interleave(block_size, 1)
        places = slots.expand(len(tile), -1) if positions is None else positions[owner]
        is_real = exists & (slots < lengths[owner, None]) & (places >= 0)
        age = own[..., None] - slots
        is_seen = (is_real[:, None] & (age >= 0) & (age < (window or room)))[:, :, None]
        bias = torch.zeros_like(is_seen, dtype=dtype)
        if slopes is not None:
            distances = places[:, None] - places.gather(1, own)[..., None]
            bias = slopes[:, None] * distances[:, :, None]

        def gathered(cache: Tensor) -> Tensor:
            """What was never written may be NaN, which a weight of 0 would not hide."""
            by_token = cache[numbers.clamp(0, blocks - 1)].transpose(2, 3).flatten(1, 2)
            return by_token.where(is_real[..., None, None], 0).to(dtype)

        queries = query[rows.clamp(max=tokens - 1)].to(dtype)
        operands = queries, gathered(keys), gathered(values), bias.where(is_seen, HIDDEN)
        return attend(*operands, scale)[0].where(is_seen.any(3, keepdim=True), 0)

    elements = room * (kv_heads * head_dim + size * (1 if slopes is None else heads))
    groups = count(tiles).split(max(1, _MOST_ELEMENTS // elements))
    mixed = torch.cat([attend_tiles(group) for group in groups]).flatten(0, 1)
    owner = _owners(count(tokens), ends)
    fits = (ends - firsts <= lengths) & (lengths <= room)
    by_token = mixed[count(tokens) + (first_tiles * size - firsts)[owner]]
    out.copy_(by_token.where(fits[owner, None, None], math.nan))


def _owners(items: Tensor, ends: Tensor) -> Tensor:
    """Each one's sequence. Spare tiles go to the last, and nothing reads their results."""
    return (items[:, None] >= ends[:-1]).sum(1)
