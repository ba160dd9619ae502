"""Finishing the attention projections, and writing keys and values to the cache."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import load_biased, narrow, widen
from ds_cuda._kernels.rms_norm import inverse_rms


@triton.jit
def _finished(
    source: tl.tensor,
    bias: tl.tensor | None,
    weight: tl.tensor | None,
    rotation: tl.tensor | None,
    starts: tl.tensor,
    inside: tl.tensor,
    head_dim: tl.tensor,
    rotary_dim: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The heads at `starts` in this program's token, after their bias, norm and rotation."""
    column = tl.arange(0, COLUMNS)[None, :]
    x = load_biased(source, bias, starts + column, inside, DTYPE)
    if weight is not None:
        unit = inverse_rms(x, head_dim, eps)
        x = x * unit * (widen(tl.load(weight + column, column < head_dim, 0), DTYPE) + offset)
    if rotation is not None:
        # Reading each element's partner again is cheaper than passing it between threads.
        half, turns = rotary_dim // 2, column < rotary_dim
        partner = tl.where(column < half, column + half, column - half)
        other = load_biased(source, bias, starts + partner, inside & turns, DTYPE)
        if weight is not None:
            other = other * unit * (widen(tl.load(weight + partner, turns, 0), DTYPE) + offset)
        row = tl.program_id(0).to(tl.int64)
        cos = tl.load(rotation + row * rotary_dim + column, turns, 1)
        sin = tl.load(rotation + (row + tl.num_programs(0)) * rotary_dim + column, turns, 0)
        x = x * cos + other * tl.where(column < half, -sin, sin)
    return x


@triton.jit(do_not_specialize=["blocks", "block_size"])
def rotate_and_store(
    query: tl.tensor,
    key: tl.tensor | None,
    value: tl.tensor | None,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor | None,
    query_bias: tl.tensor | None,
    key_bias: tl.tensor | None,
    value_bias: tl.tensor | None,
    query_weight: tl.tensor | None,
    key_weight: tl.tensor | None,
    value_weight: tl.tensor | None,
    out: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    rotary_dim: tl.tensor,
    blocks: tl.tensor,
    block_size: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes `HEADS` heads of one token's query, key and value."""
    row, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS
    head, column = first_head + tl.arange(0, HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + row).to(tl.int64)
    fits = (slot >= 0) & (slot < blocks * block_size)
    starts, inside = head * PARTS * head_dim, (head < heads) & (column < head_dim)
    query += row * heads * PARTS * head_dim
    x = _finished(
        query, query_bias, query_weight, rotation, starts, inside,
        head_dim, rotary_dim, eps, offset, DTYPE, COLUMNS,
    )  # fmt: skip
    x = tl.where(fits, x, float("nan"))
    tl.store(out + (row * heads + head) * head_dim + column, narrow(x, DTYPE), inside)
    if fits & (first_head < kv_heads):
        start, cached = row * kv_heads * PARTS * head_dim, (head < kv_heads) & (column < head_dim)
        at = ((slot // block_size * kv_heads + head) * block_size + slot % block_size) * head_dim
        part = head_dim if PARTS == 3 else 0
        if key is not None:
            x = _finished(
                key + start, key_bias, key_weight, rotation, starts + part, cached,
                head_dim, rotary_dim, eps, offset, DTYPE, COLUMNS,
            )  # fmt: skip
            tl.store(keys + at + column, narrow(x, DTYPE), cached)
        if value is not None:
            x = _finished(
                value + start, value_bias, value_weight, None, starts + 2 * part, cached,
                head_dim, rotary_dim, eps, offset, DTYPE, COLUMNS,
            )  # fmt: skip
            tl.store(values + at + column, narrow(x, DTYPE), cached)
