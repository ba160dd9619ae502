"""RMSNorm, rotary positions and the gated activation for training, forward and backward."""

import triton
import triton.language as tl

from ds_cuda._kernels.activation import share_of, slope_of_power
from ds_cuda._kernels.floats import narrow, widen
from ds_cuda._kernels.rms_norm import inverse_rms


@triton.jit
def rms_norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor | None,
    grad_x: tl.tensor,
    rows: tl.tensor,
    hidden_size: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program sums the weight's gradient over its own rows. Atomics would not repeat."""
    column, row = tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    inside = column < hidden_size
    scaling, total = tl.load(weight + column, inside, 0), tl.zeros([BLOCK], tl.float32)
    while row < rows:
        at = row * hidden_size + column
        unit = widen(tl.load(x + at, inside, 0), DTYPE)
        slope = widen(tl.load(grad + at, inside, 0), DTYPE)
        scale = inverse_rms(unit, hidden_size, eps)
        unit *= scale
        total += slope * unit
        slope *= scaling
        slope -= unit * (tl.sum(slope * unit) / hidden_size)
        tl.store(grad_x + at, narrow(slope * scale, DTYPE), inside)
        row += tl.num_programs(0)
    if partials is not None:
        tl.store(partials + tl.program_id(0).to(tl.int64) * hidden_size + column, total, inside)


@triton.jit
def rotate_heads(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    head_dim: tl.tensor,
    rotary_dim: tl.tensor,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row has all of one token's heads. The tables have `tokens` rows, and then repeat."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside, element = row * width + column, column < width, column % head_dim
    turns, is_low = inside & (element < rotary_dim), element < rotary_dim // 2
    away = tl.where(is_low, rotary_dim // 2, -(rotary_dim // 2))
    entry = row % tokens * rotary_dim + element
    own = widen(tl.load(x + at, inside, 0), DTYPE) * tl.load(cos + entry, turns, 1)
    other = widen(tl.load(x + at + away, turns, 0), DTYPE)
    if TRANSPOSED:
        other *= -tl.load(sin + entry + away, turns, 0)
    else:
        other *= tl.load(sin + entry, turns, 0)
    tl.store(out + at, narrow(tl.where(is_low, own - other, own + other), DTYPE), inside)


@triton.jit
def gated_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    out: tl.tensor,
    inner_size: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * inner_size + column, column < inner_size
    x = widen(tl.load(gate + at, inside, 0), DTYPE)
    factor = widen(tl.load(up + at, inside, 0), DTYPE)
    incoming = widen(tl.load(grad + at, inside, 0), DTYPE)
    share = share_of(x, ACTIVATION)
    slope = share - x * share * (1 - share) * slope_of_power(x, ACTIVATION)
    tl.store(grad_gate + at, narrow(incoming * factor * slope, DTYPE), inside)
    tl.store(grad_up + at, narrow(incoming * (x * share), DTYPE), inside)
    tl.store(out + at, narrow(x * share * factor, DTYPE), inside)
