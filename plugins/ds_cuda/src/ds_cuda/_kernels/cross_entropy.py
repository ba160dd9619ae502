"""Cross-entropy over a slice of the vocabulary."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        x /= softcap
        # Near 0 it is a series, since the other form would lose its leading digits there.
        s = x * x
        series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
        x = tl.where(s < 0.0625, series, 1 - 2 / (1 + tl.exp(2 * x))) * softcap
    return x


@triton.jit(do_not_specialize=["start"])
def cross_entropy_forward(
    logits: tl.tensor,
    labels: tl.tensor,
    totals: tl.tensor,
    picked: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    softcap: tl.tensor,
    DTYPE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, done = tl.program_id(0).to(tl.int64), 0
    logits += row * width
    earlier = tl.load(totals + row)
    top = tl.maximum(earlier, -3e38)
    total = tl.exp(earlier - top)
    while done < width:
        column = done + tl.arange(0, BLOCK)
        x = capped(widen(tl.load(logits + column, column < width, 0), DTYPE), softcap, CAPPED)
        x = tl.where(column < width, x, -float("inf"))
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
        done += BLOCK
    tl.debug_barrier()  # every thread must have read the earlier total
    tl.store(totals + row, top + tl.log(total))
    label = tl.load(labels + row) - start
    if (label >= 0) & (label < width):
        tl.store(picked + row, capped(widen(tl.load(logits + label), DTYPE), softcap, CAPPED))


@triton.jit(do_not_specialize=["start"])
def cross_entropy_backward(
    logits: tl.tensor,
    labels: tl.tensor,
    totals: tl.tensor,
    factors: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    softcap: tl.tensor,
    DTYPE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + row * width + column, column < width
    x = capped(widen(tl.load(places, inside, 0), DTYPE), softcap, CAPPED)
    slope = tl.exp(x - tl.load(totals + row))
    slope = tl.where(column == tl.load(labels + row) - start, slope - 1, slope)
    if CAPPED:
        slope *= 1 - (x / softcap) * (x / softcap)
    tl.store(places, narrow(slope * tl.load(factors + row), DTYPE), inside)
