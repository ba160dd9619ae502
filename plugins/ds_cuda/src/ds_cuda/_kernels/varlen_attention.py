"""Tiled attention over packed sequences. A tile visits only the keys that its tokens see.

The grid is tiles of tokens, heads of each row of the batch, and blocks of a result's columns. The
backward pass has a kernel for the queries and one for the keys, so it needs no atomics.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen
from ds_cuda._kernels.products import as_operand, load_operand

_LOWEST = tl.constexpr(-3.0e38)  # finite, so that a row with nothing to see yet makes no NaN


@triton.jit
def _heads(token: tl.tensor, tokens: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The place of one head of these tokens, or -1. `head` counts over the whole batch."""
    place = ((head // heads).to(tl.int64) * tokens + token) * heads + head % heads
    return tl.where(token < tokens, place, -1)


@triton.jit
def _load(
    x: tl.tensor, at: tl.tensor, column: tl.tensor, head_dim: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    inside = (at[:, None] >= 0) & (column[None, :] < head_dim)
    return load_operand(x + at[:, None] * head_dim + column[None, :], inside, DTYPE)


@triton.jit
def _store(
    x: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    head_dim: tl.tensor,
    values: tl.tensor,
    DTYPE: tl.constexpr,
) -> None:
    inside = (at[:, None] >= 0) & (column[None, :] < head_dim)
    tl.store(x + at[:, None] * head_dim + column[None, :], narrow(values, DTYPE), inside)


@triton.jit
def _dots(
    x: tl.tensor,
    x_at: tl.tensor,
    y: tl.tensor,
    y_at: tl.tensor,
    column: tl.tensor,
    head_dim: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Over `DEPTH` elements at a time, or with a depth of 0, over a head that `column` covers."""
    result = tl.zeros((x_at.shape[0], y_at.shape[0]), tl.float32)
    if DEPTH == 0:
        left, right = (
            _load(x, x_at, column, head_dim, DTYPE),
            _load(y, y_at, column, head_dim, DTYPE),
        )
        result = tl.dot(left, tl.trans(right), result, input_precision="ieee")
    else:
        for done in range(0, head_dim, DEPTH):
            part = done + tl.arange(0, DEPTH)
            left, right = (
                _load(x, x_at, part, head_dim, DTYPE),
                _load(y, y_at, part, head_dim, DTYPE),
            )
            result = tl.dot(left, tl.trans(right), result, input_precision="ieee")
    return result


@triton.jit
def _queries(
    first_keys: tl.tensor, tokens: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """This tile's tokens and their first keys, and the range of all their keys."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = first_keys + (tl.program_id(1) // heads).to(tl.int64) * tokens + token
    firsts = tl.maximum(tl.load(own, token < tokens, tokens), 0)
    return token, firsts, tl.min(firsts), tl.minimum((tl.program_id(0) + 1) * ROWS, tokens)


@triton.jit(do_not_specialize=["tokens"])
def attend_packed(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    first_keys: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token, firsts, start, stop = _queries(first_keys, tokens, heads, ROWS)
    rows = _heads(token, tokens, tl.program_id(1), heads)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    top, total = tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, KEYS):
        other = first + tl.arange(0, KEYS)
        keys = _heads(other, tokens, tl.program_id(1) // (heads // kv_heads), kv_heads)
        scores = _dots(query, rows, key, keys, column, head_dim, DTYPE, DEPTH) * scale
        is_seen = (other[None, :] >= firsts[:, None]) & (other[None, :] <= token[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, axis=1))
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        top, total = higher, total * fade + tl.sum(weights, axis=1)
        values = _load(value, keys, column, head_dim, DTYPE)
        mixed *= fade[:, None]
        mixed = tl.dot(as_operand(weights, DTYPE), values, mixed, input_precision="ieee")
    total = tl.where(rows >= 0, total, 1.0)
    _store(out, rows, column, head_dim, mixed / total[:, None], DTYPE)
    tl.store(log_sums + rows, top + tl.log(total), (rows >= 0) & (tl.program_id(2) == 0))


@triton.jit(do_not_specialize=["tokens"])
def differentiate_queries(
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    first_keys: tl.tensor,
    grad_query: tl.tensor,
    alongs: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """It leaves each row's product of its result and its gradient in `alongs`, for the keys."""
    token, firsts, start, stop = _queries(first_keys, tokens, heads, ROWS)
    rows = _heads(token, tokens, tl.program_id(1), heads)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    log_sum, along = tl.load(log_sums + rows, rows >= 0, 0), tl.zeros((ROWS,), tl.float32)
    for done in range(0, head_dim, 32):
        part = done + tl.arange(0, 32)[None, :]
        at, inside = rows[:, None] * head_dim + part, (rows[:, None] >= 0) & (part < head_dim)
        results = widen(tl.load(out + at, inside, 0), DTYPE)
        along += tl.sum(results * widen(tl.load(grad + at, inside, 0), DTYPE), axis=1)
    tl.store(alongs + rows, along, (rows >= 0) & (tl.program_id(2) == 0))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, stop, KEYS):
        other = first + tl.arange(0, KEYS)
        keys = _heads(other, tokens, tl.program_id(1) // (heads // kv_heads), kv_heads)
        scores = _dots(query, rows, key, keys, column, head_dim, DTYPE, DEPTH) * scale
        is_seen = (other[None, :] >= firsts[:, None]) & (other[None, :] <= token[:, None])
        weights = tl.exp(tl.where(is_seen, scores - log_sum[:, None], float("-inf")))
        slopes = _dots(grad, rows, value, keys, column, head_dim, DTYPE, DEPTH) - along[:, None]
        block = _load(key, keys, column, head_dim, DTYPE)
        total = tl.dot(as_operand(weights * slopes, DTYPE), block, total, input_precision="ieee")
    _store(grad_query, rows, column, head_dim, total * scale, DTYPE)


@triton.jit(do_not_specialize=["tokens"])
def differentiate_keys(
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_sums: tl.tensor,
    alongs: tl.tensor,
    first_keys: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    scale: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The scores are transposed: a tile has `ROWS` keys, and takes `KEYS` queries at a time."""
    start, group = tl.program_id(0) * ROWS, heads // kv_heads
    own = start + tl.arange(0, ROWS)
    keys = _heads(own, tokens, tl.program_id(1), kv_heads)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    first_keys += (tl.program_id(1) // kv_heads).to(tl.int64) * tokens
    last, stop = start, tokens  # the first keys never fall, so the last query is found by halving
    while stop - last > 1:
        middle = (last + stop) // 2
        sees = tl.load(first_keys + middle) < start + ROWS
        last, stop = tl.where(sees, middle, last), tl.where(sees, stop, middle)
    key_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    value_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(stop - start, KEYS) * group):
        token = start + step // group * KEYS + tl.arange(0, KEYS)
        rows = _heads(token, tokens, tl.program_id(1) * group + step % group, heads)
        firsts = tl.load(first_keys + token, rows >= 0, tokens)
        log_sum, along = (
            tl.load(log_sums + rows, rows >= 0, 0),
            tl.load(alongs + rows, rows >= 0, 0),
        )
        scores = _dots(key, keys, query, rows, column, head_dim, DTYPE, DEPTH) * scale
        is_seen = (own[:, None] >= firsts[None, :]) & (own[:, None] <= token[None, :])
        weights = tl.exp(tl.where(is_seen, scores - log_sum[None, :], float("-inf")))
        slopes = _dots(value, keys, grad, rows, column, head_dim, DTYPE, DEPTH) - along[None, :]
        block = _load(grad, rows, column, head_dim, DTYPE)
        value_total = tl.dot(as_operand(weights, DTYPE), block, value_total, input_precision="ieee")
        slopes = as_operand(weights * slopes, DTYPE)
        block = _load(query, rows, column, head_dim, DTYPE)
        key_total = tl.dot(slopes, block, key_total, input_precision="ieee")
    _store(grad_key, keys, column, head_dim, key_total * scale, DTYPE)
    _store(grad_value, keys, column, head_dim, value_total, DTYPE)
