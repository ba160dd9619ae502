"""A step of a fused model: from chunks of tokens to their logits, over the paged cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_infer import _reading
from ds_infer._engine import head
from ds_infer._engine.blocks import BLOCK_SIZE, blocks_for
from ds_infer._engine.lookup import STEP_ROWS
from ds_infer._engine.rotations import Rotations
from ds_infer._engine.sampling import Row
from ds_infer._engine.scheduler import MAX_RUNNING, Chunk
from ds_infer._kernels import Call, Kernels, Program, without_autocast
from ds_infer._share import Share
from ds_infer._step import Buffers, Layout, Pages, Step, StepShape
from ds_models import Family
from ds_models.formats.modules import QuantizedEmbedding

_KEPT_SHAPES = 2 * MAX_RUNNING


def token_bytes(base: Any, family: Family, share: Share) -> int:
    """What one token takes in this rank's cache."""
    decoder, _ = _reading.read(base, family, share)
    return 2 * len(decoder.blocks) * decoder.kv_heads * decoder.head_dim * decoder.dtype.itemsize


class PagedRunner:
    def __init__(
        self,
        model: Any,
        base: Any,
        family: Family,
        share: Share,
        *,
        blocks: int,
        longest: int,
        step_tokens: int,
        captures: bool,
    ) -> None:
        self._model, self._base, self._family, self._share = model, base, family, share
        self._decoder, self._watch = decoder, _ = _reading.read(base, family, share)
        self.kernels, self._captures = Kernels(decoder.device, decoder.dtype, True), captures
        # Quantized ends take and give float32, which saves converting every logit.
        self._wide = Kernels(decoder.device, torch.float32, True)
        self._rotations = Rotations(base, decoder)
        self.horizon = self._rotations.horizon
        # More tokens of a mixture would read more of its experts.
        self.guessed_rows = 0 if family.expert_size else STEP_ROWS
        rows = max(step_tokens, STEP_ROWS) + MAX_RUNNING
        self._buffers = Buffers(decoder.device, rows)
        self._logits = Buffers(decoder.device, MAX_RUNNING + STEP_ROWS)

        shape = len(decoder.blocks), 2, blocks, decoder.kv_heads, BLOCK_SIZE, decoder.head_dim
        self._cache = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        # Everything that describes a step lies in one tensor, to reach a device in one copy.
        sizes = {"ids": 2 * rows, "positions": rows, "slots": rows, "outputs": rows}
        sizes |= {"starts": MAX_RUNNING + 1, "lengths": MAX_RUNNING}
        sizes |= {"table": MAX_RUNNING * blocks_for(longest)}
        self._staged = torch.zeros(sum(sizes.values()), dtype=torch.int32, device="cpu")
        self._sent = self._staged.to(decoder.device)
        self._inputs = dict(zip(sizes, self._sent.split(list(sizes.values())), strict=True))
        parts = (part.numpy() for part in self._staged.split(list(sizes.values())))
        self._host = dict(zip(sizes, parts, strict=True))
        self._inputs["ids"] = self._inputs["ids"].view(torch.int64)
        self._host["ids"] = self._host["ids"].view(np.int64)
        self._table = self._host["table"].reshape(MAX_RUNNING, -1)
        self._body = functools.lru_cache(_KEPT_SHAPES)(self._bind_body)
        self._head = functools.cache(self._bind_head)

    def is_current(self) -> bool:
        return (
            self._watch.sees_no_edit() and self.kernels.are_current() and self._wide.are_current()
        )

    def run(self, chunks: list[Chunk]) -> Row:
        """A row for each of the chunks' outputs. The next step writes over them."""
        rows, outputs, end = self._describe(chunks)
        if self._sent is not self._staged:
            self._sent.copy_(self._staged)
        step, positions, program = self._body(rows)
        with without_autocast(self._decoder.device):
            if self._family.query_scale:
                scales = self._family.query_scale(self._base.config, positions)
                step.query_scales.copy_(scales.unsqueeze(1))
            self._rotations.fill(step.rotations, chunks, positions, end)
            program()
            if not outputs:
                return np.empty((0, 0), np.float32)
            logits, program = self._head(outputs, outputs < rows)
            program()
        return logits.cpu().numpy() if isinstance(logits, Tensor) else logits

    def _describe(self, chunks: list[Chunk]) -> tuple[int, int, int]:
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
        spare = min(len(ids), MAX_RUNNING) - len(chunks)  # a step's shape is its count of rows
        starts, lengths = starts + starts[-1:] * spare, lengths + [0] * spare
        described = ids, positions, slots, outputs, starts, lengths
        for part, values in zip(self._host.values(), described, strict=False):
            part[: len(values)] = values
        return len(ids), len(outputs), max(lengths)

    def _bind_body(self, rows: int) -> tuple[Step, Tensor, Program]:
        given, sequences = self._inputs, min(rows, MAX_RUNNING)
        layout = Layout(
            given["slots"][:rows],
            given["table"].view(MAX_RUNNING, -1)[:sequences],
            given["starts"][: sequences + 1],
            given["lengths"][:sequences],
        )
        shape = StepShape(rows, self._rotations.dims, self._family.query_scale is not None)
        step = Step(self._decoder, self.kernels, self._share, shape, self._buffers)
        ids, positions = given["ids"][:rows], given["positions"][:rows]
        pages = [Pages(keys, values, layout) for keys, values in self._cache]
        calls = itertools.chain(self._embedding(step, ids, positions), step.calls(pages))
        program = Program(calls, rows, self.kernels, self._captures and rows <= MAX_RUNNING)
        return step, positions, program

    def _embedding(self, step: Step, ids: Tensor, positions: Tensor) -> Iterator[Call]:
        decoder, module = self._decoder, self._base.get_input_embeddings()
        embedded = self._buffers.get("embedded", decoder.dtype, len(ids), decoder.hidden_size)
        if isinstance(module, QuantizedEmbedding):
            (table,) = module.matrices("weight")
            stored = {"codes": table.codes, "scales": table.scales}
            yield self._wide.bind(
                f"embedding[{table.format}]", ids=ids, **stored, out=step.residual
            )
        else:
            yield partial(torch.index_select, module.weight.data, 0, ids, out=embedded)
            yield partial(step.residual.copy_, embedded)
        if (factor := getattr(module, "embed_scale", None)) is not None:  # Gemma's
            yield partial(step.residual.mul_, factor.to(decoder.dtype))
        if self._family.positions == "learned":
            yield partial(
                torch.index_select, self._base.wpe.weight.data, 0, positions, out=embedded
            )
            yield partial(step.residual.add_, embedded)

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
