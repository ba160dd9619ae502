"""A step of a fused model: from chunks of tokens to their logits, over the paged cache."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ds_accel
from ds_infer._decoder import Decoder, Mixture
from ds_infer._engine import head
from ds_infer._engine.blocks import BLOCK_SIZE, blocks_for
from ds_infer._engine.lookup import STEP_ROWS
from ds_infer._engine.rotations import Rotations
from ds_infer._engine.sampling import Row
from ds_infer._engine.scheduler import MAX_RUNNING, Chunk
from ds_infer._kernels import Call, Kernels, Program, without_autocast
from ds_infer._share import Share
from ds_infer._step import Step, StepShape
from ds_infer._step.caches import Caches, Kept, Layout, Pages, Sequences, States
from ds_infer._step.workspace import Buffers
from ds_infer._watch import Watch
from ds_models import Family
from ds_models.family import tables_of, without_placeholders
from ds_models.formats.modules import QuantizedEmbedding

_KEPT_SHAPES = 2 * MAX_RUNNING
_FEWEST_SEQUENCES, _FEWEST_BLOCKS = 8, 4  # in a bucket; smaller ones would save next to nothing


def cache_bytes(decoder: Decoder) -> tuple[int, int]:
    """What one token's keys and values take on this rank, and what one sequence's states do."""
    elements = sum(2 * each.kv_heads * each.head_dim for each in decoder.keyed.values())
    shapes = (shape for mixer in decoder.recurrent.values() for shape in mixer.state_shapes)
    return elements * decoder.dtype.itemsize, 4 * sum(map(math.prod, shapes))


class PagedRunner:
    """Where the device compiles each shape, a step is padded to its buckets.

    The padding is one more sequence, which has no slots, no keys and no state. So it stores
    nothing, and its rows, which no other row reads, come out as NaN.
    """

    def __init__(
        self,
        model: Any,
        base: Any,
        family: Family,
        share: Share,
        decoder: Decoder,
        watch: Watch,
        *,
        blocks: int,
        state_slots: int,
        longest: int,
        step_tokens: int,
        captures: bool,
    ) -> None:
        self._model, self._base, self._family, self._share = model, base, family, share
        self._decoder, self._watch = decoder, watch
        self.kernels, self._captures = Kernels(decoder.device, decoder.dtype, True), captures
        # Quantized ends take and give float32, which saves converting every logit.
        self._wide = Kernels(decoder.device, torch.float32, True)
        self._rotations = Rotations(base, decoder)
        self.horizon = self._rotations.horizon
        has_experts = any(isinstance(block.mlp, Mixture) for block in decoder.blocks)
        # More tokens of a mixture would read more of its experts.
        self.guessed_rows = 0 if has_experts else STEP_ROWS
        self._bucket = bucket = ds_accel.get_accelerator().bucket
        rows = bucket(max(step_tokens, STEP_ROWS) + MAX_RUNNING)
        sequences = bucket(MAX_RUNNING + 1, MAX_RUNNING)
        self._width = blocks_for(longest)
        self._buffers = Buffers(decoder.device, rows)
        self._logits = Buffers(decoder.device, bucket(MAX_RUNNING + STEP_ROWS))
        self._tables = Buffers(decoder.device, sequences)

        empty = partial(torch.empty, device=decoder.device)
        self._pages = {
            index: empty(2, blocks, each.kv_heads, BLOCK_SIZE, each.head_dim, dtype=decoder.dtype)
            for index, each in decoder.keyed.items()
        }
        self._states = {
            index: [empty(state_slots, *shape, dtype=torch.float32) for shape in each.state_shapes]
            for index, each in decoder.recurrent.items()
        }
        self._has_tail = decoder.tail < len(decoder.blocks)
        # Everything that describes a step lies in one tensor, to reach a device in one copy.
        sizes = {"ids": 2 * rows, "positions": rows, "slots": rows, "outputs": rows}
        sizes |= {"starts": sequences + 1, "lengths": sequences}
        sizes |= {"output_starts": sequences + 1, "sources": sequences, "targets": rows}
        sizes |= {"table": sequences * self._width}
        self._staged = torch.zeros(sum(sizes.values()), dtype=torch.int32, device="cpu")
        self._sent = self._staged.to(decoder.device)
        self._inputs = dict(zip(sizes, self._sent.split(list(sizes.values())), strict=True))
        parts = (part.numpy() for part in self._staged.split(list(sizes.values())))
        self._host = dict(zip(sizes, parts, strict=True))
        self._inputs["ids"] = self._inputs["ids"].view(torch.int64)
        self._host["ids"] = self._host["ids"].view(np.int64)
        self._table = self._host["table"].reshape(sequences, -1)
        self._body = functools.lru_cache(_KEPT_SHAPES)(self._bind_body)
        self._head = functools.cache(self._bind_head)

    def is_current(self) -> bool:
        return (
            self._watch.sees_no_edit() and self.kernels.are_current() and self._wide.are_current()
        )

    def run(self, chunks: list[Chunk]) -> Row:
        """A row for each of the chunks' outputs, then any padding. The next step reuses them."""
        rows, outputs, sequences, end, has_other_rows = self._describe(chunks)
        kept = outputs if self._has_tail else rows  # which go through the last blocks
        # Other devices skip a table's unused part, so there the widest serves every step.
        width = min(self._bucket(max(blocks_for(end), _FEWEST_BLOCKS), self._width), self._width)
        if self._sent is not self._staged:
            self._sent.copy_(self._staged)
        step, positions, program = self._body(rows, kept, sequences, width)
        with without_autocast(self._decoder.device):
            if self._family.query_scale:
                scales = self._family.query_scale(self._base.config, positions)
                step.query_scales.copy_(scales.unsqueeze(1))
            self._rotations.fill(step.rotations, chunks, positions, end)
            program()
            if not outputs:
                return np.empty((0, 0), np.float32)
            logits, program = self._head(outputs, has_other_rows and kept == rows)
            program()
        return logits.cpu().numpy() if isinstance(logits, Tensor) else logits

    def _describe(self, chunks: list[Chunk]) -> tuple[int, int, int, int, bool]:
        """The step's rows, outputs, sequences and longest length, and if any token is no output."""
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        starts, lengths = [0], []
        for row, (sequence, tokens, wanted) in enumerate(chunks):
            own, blocks = range(sequence.computed, sequence.computed + len(tokens)), sequence.blocks
            ids += tokens
            positions += own
            slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in own]
            outputs += range(len(ids) - wanted, len(ids))
            starts.append(len(ids))
            lengths.append(own.stop)
            self._table[row, : len(blocks)] = blocks
        bucket, has_other_rows = self._bucket, len(outputs) < len(ids)
        rows = bucket(len(ids))
        if padding := rows - len(ids):
            ids += [0] * padding
            positions += [0] * padding
            slots += [-1] * padding
        outputs += [0] * (bucket(len(outputs)) - len(outputs))
        # On other devices, a step's shape is its count of rows.
        sequences = min(rows, bucket(max(len(chunks) + 1, _FEWEST_SEQUENCES), MAX_RUNNING))
        spare = sequences - len(chunks)  # the first of which takes the padding
        starts, lengths = starts + [rows] * spare, lengths + [0] * spare
        described = ids, positions, slots, outputs, starts, lengths
        for part, values in zip(self._host.values(), described, strict=False):
            part[: len(values)] = values
        if self._has_tail:
            ends = itertools.accumulate(chunk.outputs for chunk in chunks)
            self._host["output_starts"][: len(starts)] = [0, *ends, *[len(outputs)] * spare]
        if self._states:
            self._describe_states(chunks, starts)
        return rows, len(outputs), sequences, max(lengths), has_other_rows

    def _describe_states(self, chunks: list[Chunk], starts: list[int]) -> None:
        sources, targets = self._host["sources"], self._host["targets"]
        targets[: starts[-1]] = sources[len(chunks) :] = -1
        for row, (sequence, _, _) in enumerate(chunks):
            sources[row] = sequence.state
            for length, slot in sequence.saves.items():
                targets[starts[row] + length - sequence.computed - 1] = slot

    def _bind_body(
        self, rows: int, kept: int, sequences: int, width: int
    ) -> tuple[Step, Tensor, Program]:
        given, narrowing = self._inputs, list[Call]()
        table = given["table"].view(-1, self._width)[:sequences, :width]
        if width < self._width:  # a kernel takes it without gaps
            strided, table = table, self._tables.get("table", torch.int32, sequences, width)
            narrowing.append(partial(table.copy_, strided))
        layout = Layout(
            given["slots"][:rows],
            table,
            given["starts"][: sequences + 1],
            given["lengths"][:sequences],
        )
        shape = StepShape(rows, self._rotations.dims, self._family.query_scale is not None)
        step = Step(self._decoder, self.kernels, self._share, shape, self._buffers)
        ids, positions = given["ids"][:rows], given["positions"][:rows]
        slots = Sequences(layout.starts, given["sources"][:sequences], given["targets"][:rows])
        caches: Caches = {index: States(pools, slots) for index, pools in self._states.items()}
        caches |= {
            index: Pages(keys, values, layout) for index, (keys, values) in self._pages.items()
        }
        tail = Kept(given["outputs"][:kept], given["output_starts"][: sequences + 1])
        body = step.calls(caches, tail if kept < rows else None)
        calls = itertools.chain(narrowing, self._embedding(step, ids, positions), body)
        program = Program(calls, rows, self.kernels, self._captures and rows <= MAX_RUNNING)
        return step, positions, program

    def _embedding(self, step: Step, ids: Tensor, positions: Tensor) -> Iterator[Call]:
        if self._family.placeholders:
            yield lambda: ids.copy_(without_placeholders(ids, self._model.config, self._family))
        targets = step.residual, step.layer_embeddings
        for table, out in zip(tables_of(self._base, self._family), targets, strict=False):
            yield from self._look_up(table, ids, out)
        if self._family.positions == "learned":
            learned = self._buffers.get("learned", torch.float32, *step.residual.shape)
            yield from self._look_up(self._base.wpe, positions, learned)
            yield partial(step.residual.add_, learned)

    def _look_up(self, module: Any, ids: Tensor, out: Tensor) -> Iterator[Call]:
        if isinstance(module, QuantizedEmbedding):
            (table,) = module.matrices("weight")
            stored = {"codes": table.codes, "scales": table.scales}
            yield self._wide.bind(f"embedding[{table.format}]", ids=ids, **stored, out=out)
        else:
            embedded = self._buffers.get("embedded", self._decoder.dtype, *out.shape)
            yield partial(torch.index_select, module.weight.data, 0, ids, out=embedded)
            yield partial(out.copy_, embedded)
        if (factor := getattr(module, "embed_scale", None)) is not None:  # Gemma's
            yield partial(out.mul_, factor.to(self._decoder.dtype))

    def _bind_head(self, outputs: int, selects: bool) -> tuple[Tensor | Row, Program]:
        logits = self._logits.get("logits", torch.float32, outputs, head.words(self._model))
        calls = self._head_calls(logits, selects)
        program = Program(calls, outputs, self.kernels, self._captures)
        return logits.numpy() if self._sent is self._staged else logits, program

    def _head_calls(self, logits: Tensor, selects: bool) -> Iterator[Call]:
        outputs, size, dtype = len(logits), self._decoder.hidden_size, self._decoder.dtype
        every = self._buffers.get("normed", dtype, len(self._host["ids"]), size)
        hidden, kernels = every[:outputs], self.kernels
        if selects:
            hidden = self._logits.get("hidden", dtype, outputs, size)
            yield partial(
                torch.index_select, every, 0, self._inputs["outputs"][:outputs], out=hidden
            )
        weight, own = head.share_of(self._model, self._share)
        if not isinstance(weight, Tensor):
            wide, kernels = self._logits.get("wide", torch.float32, outputs, size), self._wide
            yield partial(wide.copy_, hidden)
            hidden = wide
        product, is_split = logits, self._share.size > 1
        if is_split or hidden.dtype != logits.dtype:
            product = self._logits.get("product", hidden.dtype, outputs, len(logits[0, own]))
        if product.numel():
            yield kernels.multiply(hidden, weight, product)
        if is_split:
            yield logits.zero_
        if product is not logits:
            yield partial(logits[:, own].copy_, product)
        if is_split:
            yield partial(self._share.join, logits)
        yield from head.finishing(self._model, self._family, logits)
