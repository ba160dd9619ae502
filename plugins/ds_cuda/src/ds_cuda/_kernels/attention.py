"""The attention kernels. Lengths change at each token, so no kernel is specialised on them."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen

LOWEST = tl.constexpr(-3.0e38)  # finite, so that a row with nothing to see makes no NaN


@triton.jit(do_not_specialize=["tokens", "capacity", "start"])
def split_qkv(
    qkv: tl.tensor,
    bias: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, column, inside = element // width, element % width, element < heads * width
    lane, token = row // tokens * heads + head, row % tokens
    cached = (lane * capacity + start + token) * width + column
    for part in tl.static_range(3):
        if INTERLEAVED:
            source = (head * 3 + part) * width + column
        else:
            source = part * heads * width + element
        total = widen(tl.load(qkv + row * 3 * heads * width + source, inside, 0), DTYPE)
        result = narrow(total + widen(tl.load(bias + source, inside, 0), DTYPE), DTYPE)
        if part == 0:
            tl.store(query + (lane * tokens + token) * width + column, result, inside)
        elif part == 1:
            tl.store(keys + cached, result, inside)
        else:
            tl.store(values + cached, result, inside)


@triton.jit
def _logits(
    scores: tl.tensor,
    positions: tl.tensor,
    key: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
) -> tl.tensor:
    """For a query that is the last of `seen` tokens."""
    places = tl.load(positions + key, key < seen, -1)
    alibi = slope * (places - tl.load(positions + seen - 1)).to(tl.float32)
    return tl.where(places >= 0, scores * scale + alibi, float("-inf"))


@triton.jit(do_not_specialize=["queries", "length"])
def masked_softmax(
    scores: tl.tensor,
    slopes: tl.tensor,
    positions: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One pass for the top score and the total, and one to write."""
    row = tl.program_id(0).to(tl.int64)
    lane, seen = row // queries, length - queries + (row % queries).to(tl.int32) + 1
    scores += row * length
    positions += lane // heads * length
    slope = tl.load(slopes + lane % heads)
    top, total, first = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), 0
    while first < seen:
        key = first + tl.arange(0, BLOCK)
        block = widen(tl.load(scores + key, key < seen, 0), DTYPE)
        logits = _logits(block, positions, key, seen, scale, slope)
        higher = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher))
        top = higher
        first += BLOCK
    share, first = 1 / tl.where(total == 0, 1.0, total), 0
    while first < length:
        key = first + tl.arange(0, BLOCK)
        block = widen(tl.load(scores + key, key < seen, 0), DTYPE)
        weights = tl.exp(_logits(block, positions, key, seen, scale, slope) - top)
        tl.store(scores + key, narrow(weights * share, DTYPE), key < length)
        first += BLOCK


@triton.jit(do_not_specialize=["capacity", "length"])
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slopes: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One pass over the cache, a block of keys at a time, rescaling when the top score rises."""
    lane, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    asked = widen(tl.load(query + lane * width + column, column < width, 0), DTYPE)
    positions += lane // heads * length
    slope = tl.load(slopes + lane % heads)
    top, total, first = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), 0
    mixed = tl.zeros((WIDTH,), tl.float32)
    while first < length:
        key = first + tl.arange(0, KEYS)
        at = (lane * capacity + key[:, None]) * width + column[None, :]
        inside = (key[:, None] < length) & (column[None, :] < width)
        scores = tl.sum(widen(tl.load(keys + at, inside, 0), DTYPE) * asked[None, :], axis=1)
        logits = _logits(scores, positions, key, length, scale, slope)
        higher = tl.maximum(top, tl.max(logits))
        fade, weights = tl.exp(top - higher), tl.exp(logits - higher)
        weighted = widen(tl.load(values + at, inside, 0), DTYPE) * weights[:, None]
        mixed = mixed * fade + tl.sum(weighted, axis=0)
        total = total * fade + tl.sum(weights)
        top = higher
        first += KEYS
    result = narrow(mixed / tl.where(total == 0, 1.0, total), DTYPE)
    tl.store(out + lane * width + column, result, column < width)
