"""Sharing sequences out among ranks, and splitting a rank's share into micro-batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # a target that does not count
# A row for each token: the input and the target
TokenSequence = np.ndarray[Any, np.dtype[np.int32]]
Bucket = Callable[[int], int]  # from a size to what it is padded to
_SHORTEST_PADDED = 0.7  # of the longest sequence in a padded micro-batch


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None  # if several sequences share a row

    def to(self, device: torch.device) -> MicroBatch:
        positions = None if self.positions is None else self.positions.to(device)
        return MicroBatch(self.inputs.to(device), self.targets.to(device), positions)


def sequence_of(inputs: Any, targets: Any) -> TokenSequence:
    return np.array([inputs, targets], dtype=np.int32).T


def micro_batches(
    sequences: list[TokenSequence],
    rank: int,
    ranks: int,
    tokens: int,
    least: int,
    packs: bool,
    bucket: Bucket = int,
    context: int | None = None,
) -> list[MicroBatch]:
    """At least `least`, if there are so many sequences, each of up to `tokens` or of one sequence.

    Every rank gets as many, since they run each pass together. Their sizes are padded to buckets,
    but a sequence not beyond the model's `context`.
    """
    group = _packed_groups if packs else partial(_padded_groups, bucket=bucket)
    groups = [group(share, tokens, least) for share in _dealt(sequences, ranks)]
    mine = groups[rank] + [[_padding(2)]] * (max(map(len, groups)) - len(groups[rank]))

    def padded_size(size: int, limit: int | None) -> int:
        return min(bucket(size), limit) if limit and size <= limit else bucket(size)

    if packs:
        return [packed(each, padded_size(sum(map(len, each)), tokens)) for each in mine]
    return [
        padded(each, bucket(len(each)), padded_size(max(map(len, each)), context)) for each in mine
    ]


def packed(sequences: list[TokenSequence], length: int = 0) -> MicroBatch:
    """Sequences without targets fill it to `length`.

    None is longer than a real one, since a position may not exist, or may change the rotations.
    """
    missing, longest = length - sum(map(len, sequences)), max(map(len, sequences))
    sizes = (min(left, longest) for left in range(missing, 0, -longest))
    sequences = [*sequences, *map(_padding, sizes)]
    inputs, targets = torch.from_numpy(np.concatenate(sequences).T[:, None].astype(np.int64, "C"))
    positions = torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None]
    return MicroBatch(inputs, targets, positions if len(sequences) > 1 else None)


def padded(sequences: list[TokenSequence], batch_size: int, length: int) -> MicroBatch:
    """Padding comes last, where a causal model cannot see it, so it needs no mask."""
    rows = np.zeros((2, batch_size, length), np.int64)
    rows[1] = IGNORED
    for number, sequence in enumerate(sequences):
        rows[:, number, : len(sequence)] = sequence.T
    return MicroBatch(*torch.from_numpy(rows))


def _padding(length: int) -> TokenSequence:
    return sequence_of([0] * length, [IGNORED] * length)


def _dealt(sequences: list[TokenSequence], count: int) -> list[list[TokenSequence]]:
    """Shares of about as many tokens, each with its longest sequence first."""
    shares: list[list[TokenSequence]] = [[] for _ in range(count)]
    sizes = [0] * count
    for sequence in sorted(sequences, key=len, reverse=True):
        emptiest = sizes.index(min(sizes))
        shares[emptiest].append(sequence)
        sizes[emptiest] += len(sequence)
    return shares


def _packed_groups(
    sequences: list[TokenSequence], tokens: int, least: int
) -> list[list[TokenSequence]]:
    needed = math.ceil(sum(min(len(sequence), tokens) for sequence in sequences) / tokens)
    return next(
        groups
        for count in itertools.count(max(least, needed))
        for groups in [list(filter(None, _dealt(sequences, count)))]
        if all(len(group) == 1 or sum(map(len, group)) <= tokens for group in groups)
    )


def _padded_groups(
    sequences: list[TokenSequence], tokens: int, least: int, bucket: Bucket
) -> list[list[TokenSequence]]:
    groups: list[list[TokenSequence]] = []
    most = max(1, len(sequences) // least)
    for sequence in sequences:
        count, longest = (len(groups[-1]) + 1, len(groups[-1][0])) if groups else (0, 0)
        has_room = groups and count <= most and bucket(count) * bucket(longest) <= tokens
        if has_room and len(sequence) >= _SHORTEST_PADDED * longest:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups
