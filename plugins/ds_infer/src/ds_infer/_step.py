"""One pass through a decoder, as a list of bound calls over buffers that it keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_infer._cache import Slots
from ds_infer._decoder import Attention, Decoder, Linear, Mixture, Mlp, Norm, Quantized
from ds_infer._kernels import Call, Kernels
from ds_infer._share import Share


class StepShape(NamedTuple):
    batch: int
    tokens: int
    rotary_dims: tuple[int, ...]
    keeps_history: bool


class _Change(NamedTuple):
    """What is still to be done to half a block's output before it joins the residual."""

    bias: Tensor | None
    norm: Norm | None


class Step:
    """Fill the inputs, and make the calls. Only tensors change from one token to the next.

    The inputs are `residual`, `past`, `positions` and `rotations`, and the outputs are `normed`
    and `history`.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels, share: Share, shape: StepShape) -> None:
        self._decoder, self._bind, self._share, self.shape = decoder, kernels.bind, share, shape
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._leading, self._rows = (shape.batch, shape.tokens), shape.batch * shape.tokens
        self.residual = self._by_row("residual", decoder.hidden_size, torch.float32)
        self.past = self._empty((), torch.int32)
        self.positions = self._empty((shape.batch, 0), torch.int32)
        self.rotations = [
            self._empty((2, *self._leading, size), torch.float32) for size in shape.rotary_dims
        ]
        self.normed = self._by_row("normed", decoder.hidden_size)
        self._change = self._by_row("change", decoder.hidden_size)
        count = len(decoder.blocks) if shape.keeps_history else 0
        self.history = [self._empty(self.normed.shape, decoder.dtype) for _ in range(count)]

    def calls(self, slots: Sequence[Slots]) -> Iterator[Call]:
        """They hold for as long as the cache stays in these slots."""
        decoder, residual, normed = self._decoder, self.residual, self.normed
        span = max(each.dropped + each.keys.shape[2] for each in slots)
        self.positions = self._empty((self.shape.batch, span), torch.int32)
        if decoder.embedding_norm is not None:
            yield self._add_and_norm(None, decoder.embedding_norm)
            yield partial(residual.copy_, normed)
        change = None
        for index, block in enumerate(decoder.blocks):
            yield self._add_and_norm(change, block.attention_norm)
            if self.history:
                yield partial(self.history[index].copy_, residual)
            if block.residual_is_normed:
                yield partial(residual.copy_, normed)
            yield from self._attention(block.attention, slots[index])
            yield from self._join()
            change = _Change(block.attention.o_proj.bias, block.attention_output_norm)
            yield self._add_and_norm(change, block.mlp_norm)
            if block.residual_is_normed:
                yield partial(residual.copy_, normed)
            if isinstance(block.mlp, Mixture):
                yield from self._mixture(block.mlp)
                change = _Change(None, block.mlp_output_norm)
            else:
                yield from self._mlp(block.mlp)
                change = _Change(block.mlp.down_proj.bias, block.mlp_output_norm)
            yield from self._join()
        yield self._add_and_norm(change, decoder.final_norm)

    def _add_and_norm(self, change: _Change | None, norm: Norm) -> Call:
        x, (bias, own_norm) = None if change is None else self._change, change or (None, None)
        if norm.bias is None:
            scaling = norm.weight, norm.eps, norm.offset
            own = (None, 0.0) if own_norm is None else (own_norm.weight, own_norm.eps)
            return self._bind("add_rms_norm", self.residual, *scaling, x, bias, *own, self.normed)
        rest = self.residual, norm.weight, norm.bias, norm.eps, self.normed
        if x is None:
            return self._bind("layer_norm", *rest)
        return self._bind("add_layer_norm", x, bias, *rest)

    def _attention(self, attention: Attention, slots: Slots) -> Iterator[Call]:
        decoder, projs = self._decoder, attention.qkv_projs
        outputs = [self._by_row(name, p.outputs) for name, p in zip("qkv", projs, strict=False)]
        for proj, output in zip(projs, outputs, strict=True):
            yield self._multiply(self.normed, proj, output)
        parts = 3 // len(projs)
        by_head = -1, parts * decoder.head_dim
        qkv = [output.view(*self._leading, *by_head) for output in outputs] * parts
        biases = [None if p.bias is None else p.bias.view(by_head) for p in projs] * parts
        kind, q_norm, k_norm = attention.rotary_kind, attention.q_norm, attention.k_norm
        rotation = (
            (0, None) if kind is None else (self.shape.rotary_dims[kind], self.rotations[kind])
        )
        norms: tuple[object, ...] = None, None, 0.0, 0.0
        if q_norm is not None and k_norm is not None:
            norms = q_norm.weight, k_norm.weight, q_norm.eps, q_norm.offset
        shape = *self._leading, decoder.heads, decoder.head_dim
        query = self._by_row("query", decoder.heads * decoder.head_dim).view(shape)
        mixed = self._by_row("q", decoder.heads * decoder.head_dim)  # whose projection is now spent
        yield self._bind(
            "rotate_and_cache",
            *(*qkv, slots.keys, slots.values, self.past, slots.dropped),
            *(*rotation, *biases, *norms, parts, query),
        )
        yield self._bind(
            "grouped_attention",
            *(query, slots.keys, slots.values, self.positions, self.past, attention.scale),
            *(slots.dropped, attention.window, decoder.alibi_slopes, mixed.view(shape)),
        )
        yield self._multiply(mixed, attention.o_proj, self._change)

    def _mlp(self, mlp: Mlp) -> Iterator[Call]:
        inner_size = mlp.up_proj.outputs
        activated = self._by_row("activated", inner_size)
        if mlp.gate_proj is None:
            yield self._multiply(self.normed, mlp.up_proj, activated)
            yield self._bind("bias_gelu", activated, mlp.up_proj.bias)
        else:
            gate, up = self._by_row("gate", inner_size), self._by_row("up", inner_size)
            yield self._multiply(self.normed, mlp.gate_proj, gate)
            yield self._multiply(self.normed, mlp.up_proj, up)
            biases = mlp.gate_proj.bias, mlp.up_proj.bias
            yield self._bind("gated_activation", gate, up, mlp.activation, *biases, activated)
        yield self._multiply(activated, mlp.down_proj, self._change)

    def _mixture(self, mixture: Mixture) -> Iterator[Call]:
        logits = self._by_row("logits", mixture.router.outputs)
        chosen = self._by_row("chosen", mixture.top_k, torch.int32)
        shares = self._by_row("shares", mixture.top_k, torch.float32)
        yield self._multiply(self.normed, mixture.router, logits)
        yield self._bind(
            "top_k_routing", logits, mixture.top_k, mixture.renormalize, chosen, shares
        )
        gate_up, down = mixture.gate_up, mixture.down
        rest = chosen, shares, mixture.activation, self._change
        if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
            weights = gate_up.codes, gate_up.scales, down.codes, down.scales, down.inputs
            yield self._bind(f"gated_experts[{down.format}]", self.normed, *weights, *rest)
        else:
            yield self._bind("gated_experts", self.normed, gate_up, down, *rest)

    def _multiply(self, x: Tensor, layer: Linear, out: Tensor) -> Call:
        """The op that follows adds the bias."""
        weight = layer.weight
        if isinstance(weight, Quantized):
            return self._bind(f"linear[{weight.format}]", x, weight.codes, weight.scales, out)
        return self._bind("linear", x, weight, out)

    def _join(self) -> Iterator[Call]:
        if self._share.size > 1:
            yield partial(self._share.join, self._change)

    def _by_row(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        """A buffer that all the blocks share."""
        if (name, size) not in self._buffers:
            self._buffers[name, size] = self._empty(
                (self._rows, size), dtype or self._decoder.dtype
            )
        return self._buffers[name, size]

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # or a later call outside it could not write to them
            return torch.empty(shape, dtype=dtype, device=self._decoder.device)
