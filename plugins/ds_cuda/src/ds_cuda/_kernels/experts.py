"""The experts' products, with one row of the result for each pair (see routing.py).

With an `ACTIVATION`, an expert's weights are its gate and then its up projection, and the result
is their gated product. `fan_out` neighbouring pairs read the same row of `x`.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.activation import activated
from ds_cuda._kernels.floats import narrow, widen
from ds_cuda._kernels.products import load_operand
from ds_cuda._kernels.routing import existing


@triton.jit
def multiply_vectors(
    x: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    fan_out: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes a few columns of one pair. Threads add up their sums only at the end."""
    blocks = tl.cdiv(out_features, COLUMNS)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    expert = existing(tl.load(chosen + pair), experts).to(tl.int64)
    matrix = expert if ACTIVATION is None else 2 * expert
    x += pair // fan_out * in_features
    first_rows = weights + (matrix * out_features + column[:, None]) * in_features
    up_rows = weights + ((matrix + 1) * out_features + column[:, None]) * in_features
    sums, up_sums = tl.zeros((COLUMNS, DEPTH), tl.float32), tl.zeros((COLUMNS, DEPTH), tl.float32)
    for done in range(0, in_features, DEPTH):
        element = done + tl.arange(0, DEPTH)[None, :]
        inside = (column[:, None] < out_features) & (element < in_features)
        # In the weights' shape, each thread reads its own part and waits for no other.
        part = widen(tl.load(x + tl.broadcast_to(element, (COLUMNS, DEPTH)), inside, 0), DTYPE)
        sums += part * widen(tl.load(first_rows + element, inside, 0), DTYPE)
        if ACTIVATION is not None:
            up_sums += part * widen(tl.load(up_rows + element, inside, 0), DTYPE)
    result = tl.sum(sums, axis=1)
    if ACTIVATION is not None:
        result = activated(result, ACTIVATION) * tl.sum(up_sums, axis=1)
    tl.store(out + pair * out_features + column, narrow(result, DTYPE), column < out_features)


@triton.jit(do_not_specialize=["tiles"])
def multiply_tiles(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    fan_out: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A program takes some columns of one tile from `sort_pairs`.

    A band of tiles goes through all the columns together, so that both operands are reused from
    the L2 cache.
    """
    program, blocks = tl.program_id(0), tl.cdiv(out_features, COLUMNS)
    tile = program // (BAND * blocks) * BAND + program % BAND
    if tl.load(order + tile * ROWS, tile < tiles, -1) < 0:
        return
    pair = tl.load(order + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = program // BAND % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    expert = tl.load(owners + tile).to(tl.int64)
    matrix = expert if ACTIVATION is None else 2 * expert
    x += pair // fan_out * in_features
    first_rows = weights + (matrix * out_features + column) * in_features
    up_rows = weights + ((matrix + 1) * out_features + column) * in_features
    result, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, in_features, DEPTH):
        element = done + tl.arange(0, DEPTH)
        is_element = element < in_features
        part = load_operand(x + element[None, :], (pair >= 0) & is_element[None, :], DTYPE)
        inside = is_element[:, None] & (column < out_features)
        block = load_operand(first_rows + element[:, None], inside, DTYPE)
        result = tl.dot(part, block, result, input_precision="ieee")
        if ACTIVATION is not None:
            block = load_operand(up_rows + element[:, None], inside, DTYPE)
            up = tl.dot(part, block, up, input_precision="ieee")
    if ACTIVATION is not None:
        result = activated(result, ACTIVATION) * up
    is_result = (pair >= 0) & (column < out_features)
    tl.store(out + pair * out_features + column, narrow(result, DTYPE), is_result)


@triton.jit
def add_shares(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    hidden_size: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up a token's pairs in a fixed order, so that every run gives the same bits."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros((BLOCK,), tl.float32), column < hidden_size
    for place in range(top_k):
        pair = row * top_k + place
        expert = tl.load(chosen + pair)
        share = tl.where((expert >= 0) & (expert < experts), tl.load(shares + pair), float("nan"))
        total += share * widen(tl.load(results + pair * hidden_size + column, inside, 0), DTYPE)
    tl.store(out + row * hidden_size + column, narrow(total, DTYPE), inside)
