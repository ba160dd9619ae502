"""The short causal convolution. A program takes some channels through one sequence."""

import triton
import triton.language as tl

from ds_cuda._kernels.activation import activated, share_of
from ds_cuda._kernels.floats import narrow, widen


@triton.jit
def _inputs(
    x: tl.tensor,
    history: tl.tensor | None,
    token: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    has_history: tl.tensor,
    channels: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`history` points just past the state, which holds what came before `start`."""
    result = widen(tl.load(x + token * channels, inside & (token >= start), 0), DTYPE)
    if history is not None:
        is_earlier = inside & (token < start) & has_history
        result += tl.load(history + (token - start) * channels, is_earlier, 0)
    return result


@triton.jit
def _sums(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    history: tl.tensor | None,
    token: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    has_history: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    exists = channel < channels
    inside = (token < end) & exists
    total = tl.zeros(inside.shape, tl.float32)
    if bias is not None:
        total += widen(tl.load(bias + channel, exists, 0), DTYPE)
    for tap in tl.static_range(WIDTH):
        seen = token + (tap + 1 - WIDTH)
        inputs = _inputs(x + channel, history, seen, start, inside, has_history, channels, DTYPE)
        total += inputs * widen(tl.load(weight + channel * WIDTH + tap, exists, 0), DTYPE)
    return total


@triton.jit(do_not_specialize=["slots"])
def causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    slots: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No window is longer than `ROWS`, so only the first tile reads the state."""
    sequence = tl.program_id(0)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    source, first = tl.load(sources + sequence).to(tl.int64), start
    history, known = (
        states + (source + 1) * WIDTH * channels + channel,
        (source >= 0) & (source < slots),
    )
    while first < end:
        token = first + tl.arange(0, ROWS)[:, None]
        inside = (token < end) & (channel < channels)
        total = _sums(
            x, weight, bias, history, token, start, end, known, channel, channels, DTYPE, WIDTH
        )
        if ACTIVATED:
            total = activated(total, "silu")
        tl.store(out + token * channels + channel, narrow(total, DTYPE), inside)
        target = tl.load(targets + token, token < end, -1).to(tl.int64)
        if tl.max(target) >= 0:
            inside &= (target >= 0) & (target < slots)
            for tap in tl.static_range(WIDTH):
                seen = token + (tap + 1 - WIDTH)
                inputs = _inputs(x + channel, history, seen, start, inside, known, channels, DTYPE)
                tl.debug_barrier()  # the row that is written may be one that was just read
                tl.store(states + (target * WIDTH + tap) * channels + channel, inputs, inside)
        first += ROWS


@triton.jit
def causal_conv_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    starts: tl.tensor,
    slopes: tl.tensor,
    partials: tl.tensor,
    grad_x: tl.tensor,
    channels: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATED: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It goes from the end, so the `slopes` of later tokens are there when they are needed.

    A sequence's row of `partials` gets its part of each tap's gradient, and then of the bias's.
    """
    sequence, taps = tl.program_id(0).to(tl.int64), tl.arange(0, TAPS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1)
    first, exists = start + (tl.cdiv(end - start, ROWS) - 1) * ROWS, channel < channels
    totals = tl.zeros([TAPS, COLUMNS], tl.float32)
    while first >= start:
        token = first + tl.arange(0, ROWS)[:, None]
        at, inside = token * channels + channel, (token < end) & exists
        slope = widen(tl.load(grad + at, inside, 0), DTYPE)
        if ACTIVATED:
            total = _sums(
                x, weight, bias, None, token, start, end, False, channel, channels, DTYPE, WIDTH
            )
            share = share_of(total, "silu")
            slope *= share + total * share * (1 - share)
        tl.store(slopes + at, slope, inside)
        tl.debug_barrier()
        totals += tl.where(taps == WIDTH, tl.sum(slope, 0)[None, :], 0)
        result = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(WIDTH):
            away = WIDTH - 1 - tap
            inputs = _inputs(x + channel, None, token - away, start, inside, False, channels, DTYPE)
            totals += tl.where(taps == tap, tl.sum(slope * inputs, 0)[None, :], 0)
            later = tl.load(slopes + at + away * channels, (token + away < end) & exists, 0)
            result += later * widen(tl.load(weight + channel * WIDTH + tap, exists, 0), DTYPE)
        tl.store(grad_x + at, narrow(result, DTYPE), inside)
        first -= ROWS
    place = (sequence * (WIDTH + 1) + taps) * channels + channel
    tl.store(partials + place, totals, (taps <= WIDTH) & exists)
