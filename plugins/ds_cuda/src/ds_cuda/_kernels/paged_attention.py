"""Tiled attention over a paged cache, with an online softmax."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow
from ds_cuda._kernels.products import as_operand, load_operand

_LOWEST = tl.constexpr(-3.0e38)  # finite, so that a row with nothing to see makes no NaN


@triton.jit
def _sequence_of(
    tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor, group: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Sequence `i` has the tiles from `starts[i] * group // ROWS + i`, which is always enough."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) * group // ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(
    do_not_specialize=["tokens", "sequences", "table_width", "blocks", "block_size", "window"]
)
def attend_tiles(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    positions: tl.tensor | None,
    slopes: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    tops: tl.tensor | None,
    totals: tl.tensor | None,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    blocks: tl.tensor,
    block_size: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A row is one token's query head, and a tile's rows share a key head.

    The grid is tiles of rows, splits of the keys, and blocks of the output's columns. With
    `partials`, the result is left there for `merge_splits`. Scores sum over `DEPTH` elements of a
    head at a time, or with a depth of 0, over a whole head that fits `COLUMNS`.
    """
    # Late tokens see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // kv_heads
    kv_head = tl.program_id(0) % kv_heads
    sequence = _sequence_of(tile, starts, sequences, group, ROWS)
    first_token, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    count = tl.minimum(tl.load(starts + sequence + 1), tokens) - first_token
    first_row = (tile - first_token * group // ROWS - sequence) * ROWS
    if (first_token < 0) | (first_row < 0) | (first_row >= count * group):
        return
    row = first_row + tl.arange(0, ROWS)
    token, head, is_row = row // group, kv_head * group + row % group, row < count * group
    flat_row = (first_token + token).to(tl.int64) * kv_heads * group + head
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = column[None, :] < head_dim
    query += flat_row[:, None] * head_dim
    table += sequence * table_width
    if positions is not None:
        positions += sequence.to(tl.int64) * table_width * block_size

    # The splits share the keys that are in use, which only the device knows.
    slot, fits = length - count, (count <= length) & (length <= table_width * block_size)
    start = tl.maximum(slot + first_row // group - window + 1, 0)
    stop = tl.where(fits, slot + tl.minimum((first_row + ROWS - 1) // group + 1, count), start)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(stop - start, splits * KEYS) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)

    if DEPTH == 0:
        asked = load_operand(query + column[None, :], is_row[:, None] & is_column, DTYPE)
    if slopes is not None:
        slope = tl.load(slopes + head)[:, None]
        own_place = (slot + token)[:, None]
        if positions is not None:
            own_place = tl.load(positions + own_place, is_row[:, None] & fits, 0)
    top, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        number, place = tl.load(table + key // block_size, key < stop, -1), key
        if positions is not None:
            place = tl.load(positions + key, key < stop, -1)
        place = tl.where((number >= 0) & (number < blocks), place, -1)
        cached = (number.to(tl.int64) * kv_heads + kv_head) * block_size + key % block_size
        at, is_real = cached[:, None] * head_dim, place[:, None] >= 0
        if DEPTH == 0:
            block = load_operand(keys + at + column[None, :], is_real & is_column, DTYPE)
            scores = tl.dot(asked, tl.trans(block), input_precision="ieee")
        else:
            scores = tl.zeros((ROWS, KEYS), tl.float32)
            for done in range(0, head_dim, DEPTH):
                element = done + tl.arange(0, DEPTH)[None, :]
                part = load_operand(query + element, is_row[:, None] & (element < head_dim), DTYPE)
                block = load_operand(keys + at + element, is_real & (element < head_dim), DTYPE)
                scores = tl.dot(part, tl.trans(block), scores, input_precision="ieee")
        scores *= scale
        if slopes is not None:
            scores += slope * (place[None, :] - own_place).to(tl.float32)
        age = (slot + token)[:, None] - key[None, :]
        is_seen = (place[None, :] >= 0) & (age >= 0) & (age < window)
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, axis=1))
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        top, total = higher, total * fade + tl.sum(weights, axis=1)
        # Padding is never read, since a weight of zero would not hide a NaN.
        content = load_operand(values + at + column[None, :], is_real & is_column, DTYPE)
        mixed *= fade[:, None]
        mixed = tl.dot(as_operand(weights, DTYPE), content, mixed, input_precision="ieee")

    total = tl.where(fits, total, float("nan"))
    inside = is_row[:, None] & is_column
    if partials is None:
        result = narrow(mixed / tl.where(total == 0, 1.0, total)[:, None], DTYPE)
        tl.store(out + flat_row[:, None] * head_dim + column[None, :], result, inside)
    else:
        entry = flat_row * splits + split
        tl.store(partials + entry[:, None] * head_dim + column[None, :], mixed, inside)
        tl.store(tops + entry, top, is_row & (tl.program_id(2) == 0))
        tl.store(totals + entry, total, is_row & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    head_dim: tl.tensor,
    DTYPE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each split's sums are relative to its own top score, and are rescaled to the highest."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    entry, is_split, is_column = row * splits + split, split < splits, column < head_dim
    top = tl.load(tops + entry, is_split, _LOWEST)
    fade = tl.exp(top - tl.max(top))
    total = tl.sum(tl.load(totals + entry, is_split, 0) * fade)
    at, inside = entry[:, None] * head_dim + column[None, :], is_split[:, None] & is_column[None, :]
    mixed = tl.sum(tl.load(partials + at, inside, 0) * fade[:, None], axis=0)
    result = narrow(mixed / tl.where(total == 0, 1.0, total), DTYPE)
    tl.store(out + row * head_dim + column, result, is_column)
