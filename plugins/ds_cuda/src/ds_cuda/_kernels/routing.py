"""Choosing each token's experts, and sorting the choices by expert.

A pair is one token with one of its experts. It is numbered by its place in `chosen`.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import widen


@triton.jit
def top_k_routing(
    logits: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    DTYPE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = expert < experts
    logit = widen(tl.load(logits + row * experts + expert, inside, 0), DTYPE)
    merit = tl.where(logit != logit, float("inf"), logit)
    rank = tl.full((BLOCK,), -1, tl.int32)
    for place in range(top_k):
        is_free = inside & (rank < 0)
        best = tl.max(tl.where(is_free, merit, float("-inf")))
        winner = tl.min(tl.where(is_free & (merit == best), expert, BLOCK))
        rank = tl.where(expert == winner, place, rank)
    is_chosen = rank >= 0
    logit = tl.where(is_chosen if RENORMALIZE else inside, logit, float("-inf"))
    weight = tl.exp(logit - tl.max(logit))
    tl.store(chosen + row * top_k + rank, expert, is_chosen)
    tl.store(shares + row * top_k + rank, weight / tl.sum(weight), is_chosen)


@triton.jit
def existing(expert: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """A bad index runs the nearest expert. Its row becomes NaN when the results are added."""
    return tl.minimum(tl.maximum(expert, 0), experts - 1)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    chosen: tl.tensor,
    order: tl.tensor,
    owners: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `order` with tiles of `ROWS` pairs, padded with -1, and `owners` with their experts.

    A program serves one expert. Each expert gets one tile more than the tile boundaries that its
    pairs cross. That is always enough, needs no word from other programs, and makes exactly
    `pairs // ROWS + experts` tiles.
    """
    expert, index = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        inside = first + index < pairs
        choice = existing(tl.load(chosen + first + index, inside, 0), experts)
        earlier += (inside & (choice < expert)).to(tl.int32)
    before, count = tl.sum(earlier), tl.zeros((), tl.int32)
    first_tile = before // ROWS + expert
    order += first_tile * ROWS
    for first in range(0, pairs, BLOCK):
        inside = first + index < pairs
        is_ours = inside & (existing(tl.load(chosen + first + index, inside, 0), experts) == expert)
        tl.store(order + count + tl.cumsum(is_ours.to(tl.int32)) - 1, first + index, is_ours)
        count += tl.sum(is_ours.to(tl.int32))
    tiles = (before + count) // ROWS - before // ROWS + 1
    padding = count + tl.arange(0, 2 * ROWS)
    tl.store(order + padding, -1, padding < tiles * ROWS)
    for first in range(0, tiles, BLOCK):
        tl.store(owners + first_tile + first + index, expert, first + index < tiles)
