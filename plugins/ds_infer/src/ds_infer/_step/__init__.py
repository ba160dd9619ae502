"""One pass through a decoder, as a list of bound calls over buffers that it keeps."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_infer._decoder import Attention, Decoder, Mixture, Norm
from ds_infer._kernels import Call, Kernels
from ds_infer._share import Share
from ds_infer._step import mixers, mlps
from ds_infer._step.caches import Caches, Kept, Pages, States
from ds_infer._step.workspace import Buffers, Workspace


class StepShape(NamedTuple):
    rows: int
    rotary_dims: tuple[int, ...]
    scales_queries: bool
    keeps_history: bool = False


class _Change(NamedTuple):
    """What is still to be done to a part's output before it joins the residual."""

    bias: Tensor | None
    norm: Norm | None


class Step:
    """Fill the inputs, and make the calls. Only tensors change from one step to the next.

    The inputs are `residual`, `layer_embeddings`, `rotations`, `query_scales` and the caches'
    layouts. The outputs are `history` and `normed`, or as many of its first rows as are kept.
    """

    def __init__(
        self, decoder: Decoder, kernels: Kernels, share: Share, shape: StepShape, buffers: Buffers
    ) -> None:
        self._decoder, self.shape = decoder, shape
        self._workspace = partial(Workspace, decoder, kernels, share, buffers)
        self._work = work = self._workspace(shape.rows, shape.rotary_dims)
        self.residual, self.normed = work.residual, work.normed
        self.rotations, self.query_scales = work.rotations, work.query_scales
        self.layer_embeddings = work.wide("layer embeddings", work.layer_inputs[:, 0].numel())
        count = len(decoder.blocks) if shape.keeps_history else 0
        self.history = [work.buffer(f"state {n}", decoder.hidden_size) for n in range(count)]

    def calls(self, caches: Caches, kept: Kept | None = None) -> Iterator[Call]:
        decoder, work, change = self._decoder, self._work, None
        yield from self._start()
        for index in range(len(decoder.blocks)):
            if index == decoder.tail and kept is not None:
                if not len(kept.rows):
                    return
                yield from _settle(work, change)
                work, change = (yield from self._narrow(kept)), None
                caches = {number: _narrowed(cache, kept) for number, cache in caches.items()}
            change = yield from self._block(work, index, caches, change)
        yield from _add_and_norm(work, change, decoder.final_norm)

    def _start(self) -> Iterator[Call]:
        decoder, work = self._decoder, self._work
        if (embedding := decoder.layer_embedding) is not None:
            yield partial(work.normed.copy_, work.residual)
            projected = work.buffer("projected", embedding.projection.outputs)
            yield from work.multiply(work.normed, embedding.projection, projected)
            yield from work.normalize(embedding.norm, projected, embedding.projection.bias)
            yield partial(self.layer_embeddings.add_, projected)
            by_block = self.layer_embeddings.view(work.rows, len(decoder.blocks), -1).transpose(
                0, 1
            )
            yield partial(torch.mul, by_block, embedding.scale, out=work.layer_inputs)
        if (factor := decoder.embedding_multiplier / decoder.residual_multiplier) != 1:
            yield partial(work.residual.mul_, factor)
        if decoder.embedding_norm is not None:
            yield from _add_and_norm(work, None, decoder.embedding_norm)
            yield partial(work.residual.copy_, work.normed)

    def _narrow(self, kept: Kept) -> Generator[Call, None, Workspace]:
        whole, tail = self._work, self._workspace(len(kept.rows), self.shape.rotary_dims, "kept ")
        for name in ("residual", "query_scales"):
            yield partial(torch.index_select, vars(whole)[name], 0, kept.rows, out=vars(tail)[name])
        sources, targets = ([*work.rotations, work.layer_inputs] for work in (whole, tail))
        for source, target in zip(sources, targets, strict=True):
            yield partial(torch.index_select, source, 1, kept.rows, out=target)
        return tail

    def _block(
        self, work: Workspace, index: int, caches: Caches, change: _Change | None
    ) -> Generator[Call, None, _Change | None]:
        """`change` is the last part's, and this block's last is returned."""
        block, residual = self._decoder.blocks[index], work.residual
        yield from _add_and_norm(work, change, block.mixer_norm)
        if self.history:
            multiplier = self._decoder.residual_multiplier
            yield partial(torch.mul, residual, multiplier, out=self.history[index])
        if block.residual_is_normed:
            yield partial(residual.copy_, work.normed)
        cache: Any = caches[index if block.lender is None else block.lender]
        if isinstance(block.mixer, Attention):
            yield from mixers.attend(work, block.mixer, cache, self.shape.scales_queries)
        else:
            yield from mixers.recur(work, block.mixer, cache)
        yield from work.join(work.change)

        change = _Change(block.mixer.o_proj.bias, block.mixer_output_norm)
        yield from _add_and_norm(work, change, block.mlp_norm)
        if block.residual_is_normed:
            yield partial(residual.copy_, work.normed)
        if isinstance(block.mlp, Mixture):
            yield from mlps.mix(work, block.mlp)
            change = _Change(None, block.mlp_output_norm)
        else:
            yield from mlps.feed_forward(work, block.mlp, work.change)
            change = _Change(block.mlp.down_proj.bias, block.mlp_output_norm)

        if (part := block.layer_input) is not None:
            yield from _add_and_norm(work, change, None)
            yield from mlps.gate_layer_input(work, part, work.layer_inputs[index])
            change = _Change(part.down_proj.bias, part.output_norm)
        if block.multiplier is None:
            return change
        yield from _settle(work, change)
        yield partial(residual.mul_, block.multiplier)
        return None


def _narrowed(cache: Pages | States, kept: Kept) -> Pages | States:
    """Nothing is stored from here on, so any slots that exist will do."""
    if isinstance(cache, States):
        return cache
    slots = cache.layout.slots[: len(kept.rows)]
    return cache._replace(layout=cache.layout._replace(slots=slots, starts=kept.starts))


def _settle(work: Workspace, change: _Change | None) -> Iterator[Call]:
    """Adds the change to the residual. The norm that comes with that is not used."""
    if change is not None:
        yield from _add_and_norm(work, change, work.decoder.final_norm)


def _add_and_norm(work: Workspace, change: _Change | None, norm: Norm | None) -> Iterator[Call]:
    """Without a norm, `normed` gets the residual as it is."""
    residual, out = work.residual, work.normed
    added: dict[str, Any] = {} if change is None else {"x": work.change, "x_bias": change.bias}
    if norm is None:
        yield from _settle(work, change)
        yield partial(out.copy_, residual)
    elif norm.bias is not None:
        op = "add_layer_norm" if added else "layer_norm"
        given = {**added, "residual": residual} if added else {"x": residual}
        yield work.bind(op, **given, weight=norm.weight, bias=norm.bias, eps=norm.eps, out=out)
    else:
        if change is not None and change.norm is not None:
            added |= {"x_weight": change.norm.weight, "x_eps": change.norm.eps}
        yield work.rms_norm(norm, residual, out, **added)
