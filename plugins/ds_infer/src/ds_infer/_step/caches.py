"""What a step is given of each block's cache."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """Where a step's tokens and their sequences lie in a cache, as the attention ops take it."""

    slots: Tensor
    table: Tensor
    starts: Tensor
    lengths: Tensor
    positions: Tensor | None = None


class Pages(NamedTuple):
    keys: Tensor
    values: Tensor
    layout: Layout


class Sequences(NamedTuple):
    """Where a step's sequences find their states and save them, as the recurrent ops take it."""

    starts: Tensor
    sources: Tensor
    targets: Tensor


class States(NamedTuple):
    pools: list[Tensor]  # one for each of the block's `state_shapes`, by slot
    sequences: Sequences
    order: Tensor | None = None  # of the rows that `sequences` describes, if it is not theirs


Caches = dict[int, Pages | States]  # by block, for those that have their own


class Kept(NamedTuple):
    """The rows that go through the decoder's tail, which are the last of their sequences."""

    rows: Tensor
    starts: Tensor
