"""One pass through a decoder, as a list of bound calls over buffers that it keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_infer._decoder import Attention, Decoder, Linear, Mixture, Mlp, Norm
from ds_infer._kernels import Call, Kernels
from ds_infer._share import Share
from ds_models.formats.modules import Quantized, expert_operands

_QKV = ("query", "key", "value")


class StepShape(NamedTuple):
    rows: int
    rotary_dims: tuple[int, ...]
    scales_queries: bool
    keeps_history: bool = False


class Layout(NamedTuple):
    """Where a step's tokens and their sequences lie in a cache, as the attention ops take it."""

    slots: Tensor
    table: Tensor
    starts: Tensor
    lengths: Tensor
    positions: Tensor | None = None


class Pages(NamedTuple):
    """One layer's cache."""

    keys: Tensor
    values: Tensor
    layout: Layout


class Buffers:
    """Memory for up to `rows` tokens, which all the blocks share, and steps that run in turn."""

    def __init__(self, device: torch.device, rows: int) -> None:
        self._device, self._rows = device, rows
        self._made: dict[tuple[object, ...], Tensor] = {}

    def get(self, name: str, dtype: torch.dtype, rows: int, size: int) -> Tensor:
        if (key := (name, dtype, size)) not in self._made:
            with torch.inference_mode(False):  # or a later call outside it could not write to it
                self._made[key] = torch.empty(self._rows, size, dtype=dtype, device=self._device)
        return self._made[key][:rows]


class _Change(NamedTuple):
    """What is still to be done to half a block's output before it joins the residual."""

    bias: Tensor | None
    norm: Norm | None


class Step:
    """Fill the inputs, and make the calls. Only tensors change from one step to the next.

    The inputs are `residual`, `rotations`, `query_scales` and the cache's layouts, and the outputs
    are `normed` and `history`.
    """

    def __init__(
        self, decoder: Decoder, kernels: Kernels, share: Share, shape: StepShape, buffers: Buffers
    ) -> None:
        self._decoder, self._bind, self._share, self.shape = decoder, kernels.bind, share, shape
        self._kernels, self._buffers = kernels, buffers
        self.residual = self._by_row("residual", decoder.hidden_size, torch.float32)
        self.rotations = [
            self._by_row(f"rotation {kind}", 2 * size, torch.float32).view(2, -1, size)
            for kind, size in enumerate(shape.rotary_dims)
        ]
        self.query_scales = self._by_row("query scales", 1, torch.float32)
        self.normed = self._by_row("normed", decoder.hidden_size)
        self._change = self._by_row("change", decoder.hidden_size)
        count = len(decoder.blocks) if shape.keeps_history else 0
        self.history = [self._by_row(f"state {n}", decoder.hidden_size) for n in range(count)]

    def calls(self, cache: Sequence[Pages]) -> Iterator[Call]:
        decoder, residual, normed = self._decoder, self.residual, self.normed
        if (factor := decoder.embedding_multiplier / decoder.residual_multiplier) != 1:
            yield partial(residual.mul_, factor)
        if decoder.embedding_norm is not None:
            yield from self._add_and_norm(None, decoder.embedding_norm)
            yield partial(residual.copy_, normed)
        change = None
        for index, block in enumerate(decoder.blocks):
            yield from self._add_and_norm(change, block.attention_norm)
            if self.history:
                yield partial(
                    torch.mul, residual, decoder.residual_multiplier, out=self.history[index]
                )
            if block.residual_is_normed:
                yield partial(residual.copy_, normed)
            yield from self._attention(block.attention, cache[index])
            yield from self._join()
            change = _Change(block.attention.o_proj.bias, block.attention_output_norm)
            yield from self._add_and_norm(change, block.mlp_norm)
            if block.residual_is_normed:
                yield partial(residual.copy_, normed)
            if isinstance(block.mlp, Mixture):
                yield from self._mixture(block.mlp)
                change = _Change(None, block.mlp_output_norm)
            else:
                yield from self._mlp(block.mlp)
                change = _Change(block.mlp.down_proj.bias, block.mlp_output_norm)
            yield from self._join()
        yield from self._add_and_norm(change, decoder.final_norm)

    def _add_and_norm(self, change: _Change | None, norm: Norm | None) -> Iterator[Call]:
        """Without a norm, `normed` gets the residual as it is."""
        residual, out = self.residual, self.normed
        added: dict[str, Any] = {} if change is None else {"x": self._change, "x_bias": change.bias}
        if norm is not None and norm.bias is not None:
            op, given = (
                ("add_layer_norm", {**added, "residual": residual})
                if added
                else ("layer_norm", {"x": residual})
            )
            yield self._bind(op, **given, weight=norm.weight, bias=norm.bias, eps=norm.eps, out=out)
            return
        if change is not None and change.norm is not None:
            added |= {"x_weight": change.norm.weight, "x_eps": change.norm.eps}
        if norm is not None or added:
            yield self._rms_norm(norm or self._decoder.final_norm, residual, out, **added)
        if norm is None:
            yield partial(out.copy_, residual)

    def _rms_norm(self, norm: Norm, residual: Tensor, out: Tensor, **added: Any) -> Call:
        scaling = {"weight": norm.weight, "eps": norm.eps, "offset": norm.offset}
        return self._bind("add_rms_norm", residual=residual, **scaling, **added, out=out)

    def _attention(self, attention: Attention, pages: Pages) -> Iterator[Call]:
        decoder, projs = self._decoder, attention.qkv_projs
        outputs = [self._by_row(name, p.outputs) for name, p in zip("qkv", projs, strict=False)]
        biases = [proj.bias for proj in projs]
        for proj, output in zip(projs, outputs, strict=True):
            yield self._multiply(self.normed, proj, output)
        for index, norm in enumerate(attention.projection_norms or ()):
            whole, size = (
                outputs[index],
                (decoder.heads, decoder.kv_heads)[index] * decoder.head_dim,
            )
            wide = self._by_row("wide", whole.shape[1], torch.float32)
            yield partial(wide.copy_, whole)
            if (bias := biases[index]) is not None:
                yield partial(wide.add_, bias)
            yield self._rms_norm(norm, wide, whole)
            outputs[index], biases[index] = self._by_row("qk"[index], size), None
            if outputs[index] is not whole:
                first = decoder.first_heads[index] * decoder.head_dim
                yield partial(outputs[index].copy_, whole[:, first : first + size])
        parts = 3 // len(projs)
        by_head = -1, parts * decoder.head_dim
        given: dict[str, Any] = {"parts": parts}
        for name, output, bias in zip(_QKV, outputs * parts, biases * parts, strict=True):
            given[name] = output.view(self.shape.rows, *by_head)
            given[f"{name}_bias"] = None if bias is None else bias.view(by_head)
        if (kind := attention.rotary_kind) is not None:
            given |= {"rotary_dim": self.shape.rotary_dims[kind], "rotation": self.rotations[kind]}
        if attention.head_norms is not None:
            q_norm, k_norm = attention.head_norms
            given |= {"query_weight": q_norm.weight, "key_weight": k_norm.weight}
            given |= {"eps": q_norm.eps, "offset": q_norm.offset}
        shape = -1, decoder.heads, decoder.head_dim
        query = self._by_row("query", decoder.heads * decoder.head_dim)
        mixed = self._by_row("q", decoder.heads * decoder.head_dim)  # whose projection is now spent
        cache, layout = {"keys": pages.keys, "values": pages.values}, pages.layout._asdict()
        given |= {"slots": layout.pop("slots"), "out": query.view(shape)}
        yield self._bind("rotate_and_store", **given, **cache)
        if self.shape.scales_queries:
            yield partial(query.mul_, self.query_scales)
        yield self._bind(
            "paged_attention",
            query=query.view(shape),
            **cache,
            **layout,
            scale=attention.scale,
            window=attention.window,
            slopes=decoder.alibi_slopes,
            out=mixed.view(shape),
        )
        yield self._multiply(mixed, attention.o_proj, self._change)

    def _mlp(self, mlp: Mlp) -> Iterator[Call]:
        inner_size = mlp.up_proj.outputs
        activated = self._by_row("activated", inner_size)
        if mlp.gate_proj is None:
            yield self._multiply(self.normed, mlp.up_proj, activated)
            yield self._bind("bias_gelu", x=activated, bias=mlp.up_proj.bias)
        else:
            gate, up = self._by_row("gate", inner_size), self._by_row("up", inner_size)
            yield self._multiply(self.normed, mlp.gate_proj, gate)
            yield self._multiply(self.normed, mlp.up_proj, up)
            given = {
                "gate": gate,
                "gate_bias": mlp.gate_proj.bias,
                "up": up,
                "up_bias": mlp.up_proj.bias,
            }
            yield self._bind("gated_activation", **given, activation=mlp.activation, out=activated)
        yield self._multiply(activated, mlp.down_proj, self._change)

    def _mixture(self, mixture: Mixture) -> Iterator[Call]:
        logits, top_k = self._by_row("logits", mixture.router.outputs), mixture.top_k
        routes = {
            "chosen": self._by_row("chosen", top_k, torch.int32),
            "shares": self._by_row("shares", top_k, torch.float32),
        }
        yield self._multiply(self.normed, mixture.router, logits)
        yield self._bind(
            "top_k_routing", logits=logits, top_k=top_k, renormalize=mixture.renormalize, **routes
        )
        gate_up, down = mixture.gate_up, mixture.down
        op, weights = "gated_experts", {"gate_up": gate_up, "down": down}
        if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
            op, weights = f"{op}[{down.format}]", expert_operands(gate_up, down)
        yield self._bind(
            op, x=self.normed, **weights, **routes, activation=mixture.activation, out=self._change
        )

    def _multiply(self, x: Tensor, layer: Linear, out: Tensor) -> Call:
        """The op that follows adds the bias."""
        return self._kernels.multiply(x, layer.weight, out)

    def _join(self) -> Iterator[Call]:
        if self._share.size > 1:
            yield partial(self._share.join, self._change)

    def _by_row(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._buffers.get(name, dtype or self._decoder.dtype, self.shape.rows, size)
