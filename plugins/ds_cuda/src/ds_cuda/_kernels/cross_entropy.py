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


@triton.jit(do_not_specialize=["first"])
def cross_entropy_forward(
    logits: tl.tensor,
    labels: tl.tensor,
    log_sums: tl.tensor,
    chosen: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    softcap: tl.tensor,
    DTYPE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, done = tl.program_id(0).to(tl.int64), 0
    logits += row * columns
    earlier = tl.load(log_sums + row)
    top = tl.maximum(earlier, -3e38)
    total = tl.exp(earlier - top)
    while done < columns:
        column = done + tl.arange(0, BLOCK)
        x = capped(widen(tl.load(logits + column, column < columns, 0), DTYPE), softcap, CAPPED)
        x = tl.where(column < columns, x, -float("inf"))
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
        done += BLOCK
    tl.debug_barrier()  # every thread must have read the earlier total
    tl.store(log_sums + row, top + tl.log(total))
    label = tl.load(labels + row) - first
    if (label >= 0) & (label < columns):
        tl.store(chosen + row, capped(widen(tl.load(logits + label), DTYPE), softcap, CAPPED))


@triton.jit(do_not_specialize=["first"])
def cross_entropy_backward(
    logits: tl.tensor,
    labels: tl.tensor,
    log_sums: tl.tensor,
    grads: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    softcap: tl.tensor,
    DTYPE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + row * columns + column, column < columns
    x = capped(widen(tl.load(places, inside, 0), DTYPE), softcap, CAPPED)
    slope = tl.exp(x - tl.load(log_sums + row))
    slope = tl.where(column == tl.load(labels + row) - first, slope - 1, slope)
    if CAPPED:
        slope *= 1 - (x / softcap) * (x / softcap)
    tl.store(places, narrow(slope * tl.load(grads + row), DTYPE), inside)
