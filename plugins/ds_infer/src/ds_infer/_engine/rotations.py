"""Rotary cosines and sines that do not depend on how a sequence is split into steps."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ds_infer import _positions
from ds_infer._decoder import Decoder
from ds_infer._engine.scheduler import Chunk

_RUN = 1024  # positions that the table grows by


class Rotations:
    """Dynamic and long scalings change their frequencies with the length of a sequence.

    A sequence's horizon is the length that they take it to have, or 0 while it makes no difference.
    """

    def __init__(self, base: Any, decoder: Decoder) -> None:
        self._decoder = decoder
        self._module: Any = None
        if decoder.rotary_kinds:  # a deep copy of a tensor needs storage, which some devices lack
            clones = {id(buffer): buffer.clone() for buffer in base.rotary_emb.buffers()}
            self._module = copy.deepcopy(base.rotary_emb, clones)
        given = getattr(base.config, "rope_parameters", None) or {}
        kinds = [given[kind[0]] if kind else given for kind, _ in decoder.rotary_kinds]
        is_dynamic = any("dynamic" in kind.get("rope_type", "") for kind in kinds)
        self._dynamic_from = base.config.max_position_embeddings if is_dynamic else math.inf
        self._long_from = min(
            (
                kind["original_max_position_embeddings"]
                for kind in kinds
                if kind.get("rope_type") == "longrope"
            ),
            default=math.inf,
        )
        self._plain_until = min(self._dynamic_from, self._long_from)
        self._tables = self._computed(range(min(_RUN, self._plain_until)), 0)  # type: ignore[arg-type]
        self.dims = tuple(table.shape[2] for table in self._tables)

    def horizon(self, prompt_length: int, length: int) -> int:
        if length > self._long_from:  # all its keys are computed again when it gets there
            return int(self._long_from) + 1
        return prompt_length if prompt_length > self._dynamic_from else 0

    def fill(self, buffers: list[Tensor], chunks: list[Chunk], positions: Tensor, end: int) -> None:
        """`end` is one past the highest of the positions."""
        if not buffers:
            return
        if end > self._plain_until or any(chunk.sequence.horizon for chunk in chunks):
            self._fill_scaled(buffers, chunks, positions)
            return
        self._look_up(buffers, positions, end)

    def _look_up(self, buffers: list[Tensor], positions: Tensor, end: int) -> None:
        while (known := self._tables[0].shape[1]) < end:
            stop = int(min(2 * known, self._plain_until))
            runs = (range(first, min(first + _RUN, stop)) for first in range(known, stop, _RUN))
            parts = zip(self._tables, *(self._computed(run, 0) for run in runs), strict=True)
            self._tables = [torch.cat(each, 1) for each in parts]
        for buffer, table in zip(buffers, self._tables, strict=True):
            torch.index_select(table, 1, positions, out=buffer)

    def _fill_scaled(self, buffers: list[Tensor], chunks: list[Chunk], positions: Tensor) -> None:
        places = (
            (position, max(sequence.horizon, (position >= self._dynamic_from) * (position + 1)))
            for sequence, tokens, _ in chunks
            for position in range(sequence.computed, sequence.computed + len(tokens))
        )
        done = 0
        for horizon, group in itertools.groupby(places, key=lambda place: place[1]):
            own = [position for position, _ in group]
            rows, done = slice(done, done + len(own)), done + len(own)
            if horizon:
                parts = self._computed(own, horizon)
            else:
                parts = [buffer.new_empty(2, len(own), buffer.shape[2]) for buffer in buffers]
                self._look_up(parts, positions[rows], max(own) + 1)
            for buffer, part in zip(buffers, parts, strict=True):
                buffer[:, rows] = part

    def _computed(self, positions: Iterable[int], horizon: int) -> list[Tensor]:
        """The module remembers the longest sequence that it has seen, until it sees a short one."""
        for asked in ([0], [*positions, max(horizon - 1, 0)]):
            ids = torch.tensor([asked], device=self._decoder.device)
            found = _positions.rotations(self._module, self._decoder, ids)
        return [torch.cat(pair)[:, :-1].contiguous() for pair in found]
