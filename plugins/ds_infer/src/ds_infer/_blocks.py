"""The transformer's blocks, on the fused kernels."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ds_accel import ops
from ds_infer._cache import RoomyLayer
from ds_infer._families import Family, Parts, score_scales
from ds_infer._parallel import Share
from ds_infer._weights import Weights

_OPS = (
    "layer_norm",
    "add_layer_norm",
    "bias_gelu",
    "bias_residual",
    "split_qkv",
    "attend",
    "linear",
)
_QUERIES = 256  # at a time, which bounds the scores' memory and skips most of what is masked


class Pass:
    """One forward pass. It calls kernels directly, so all that it is given must be valid."""

    def __init__(
        self,
        family: Family,
        config: Any,
        weights: Weights,
        share: Share,
        positions: Tensor,
        tokens: int,
    ) -> None:
        self._family, self._weights, self._share = family, weights, share
        self._positions, self._scales = positions, score_scales(family, config)
        self._residual_is_normed = (
            family.is_bloom and config.apply_residual_connection_post_layernorm
        )
        device, dtype = weights.device, weights.dtype
        self._slopes = weights.slopes
        self._kernels = SimpleNamespace(**{op: ops.kernel_for(op, device, dtype) for op in _OPS})

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        batch, heads, width = (
            len(positions),
            len(self._slopes),
            config.hidden_size // config.num_attention_heads,
        )
        rows = batch * tokens
        self._query = empty(batch, heads, tokens, width)
        self._qkv, self._mixed = empty(rows, 3 * heads * width), empty(rows, heads * width)
        self._qkv_by_token = self._qkv.view(batch, tokens, -1)
        self._inner = empty(rows, share.inner.stop - share.inner.start)
        self._normed, self._change = (
            empty(rows, config.hidden_size),
            empty(rows, config.hidden_size),
        )

    def run(
        self, embedded: Tensor, layers: Sequence[RoomyLayer] | None, history: list[Tensor] | None
    ) -> Tensor:
        """The last hidden state. `history`, if given, receives each block's input."""
        weights, normed, change = self._weights, self._normed, self._change
        residual = embedded.to(torch.float32, copy=True).reshape(normed.shape).contiguous()
        if self._family.is_bloom:
            self._kernels.layer_norm(residual, *weights.outer_norms[0], normed)
            residual.copy_(normed)
        for index, block in enumerate(weights.blocks):
            if index:
                bias = weights.blocks[index - 1].down[1]
                self._kernels.add_layer_norm(change, bias, residual, *block.first_norm, normed)
            else:
                self._kernels.layer_norm(residual, *block.first_norm, normed)
            if history is not None:
                history.append(residual.to(weights.dtype, copy=True).view(embedded.shape))
            if self._residual_is_normed:
                residual.copy_(normed)
            self._attention(block, self._scales[index], layers[index] if layers else RoomyLayer())
            self._kernels.add_layer_norm(
                change, block.projection[1], residual, *block.second_norm, normed
            )
            if self._residual_is_normed:
                residual.copy_(normed)
            self._mlp(block)
        self._kernels.bias_residual(change, weights.blocks[-1].down[1], residual)
        result = normed.new_empty(embedded.shape)
        self._kernels.layer_norm(residual, *weights.outer_norms[-1], result.view(normed.shape))
        for layer in layers or ():  # only now, so that a pass that fails leaves the cache as it was
            layer.lengths = [self._positions.shape[1]] * 2
        return result

    def _attention(self, block: Parts, scale: float, layer: RoomyLayer) -> None:
        query, (weight, bias) = self._query, block.qkv
        keys, values = layer.with_room(query)
        self._kernels.linear(self._normed, weight, self._qkv)
        interleaved, start = self._family.is_bloom, layer.lengths[0]
        self._kernels.split_qkv(self._qkv_by_token, bias, interleaved, query, keys, values, start)
        if query.shape[2] == 1:
            self._kernels.attend(
                query, keys, values, scale, self._slopes, self._positions, self._mixed
            )
        else:
            with torch.autocast(query.device.type, enabled=False):
                self._attend_many(keys, values, scale)
        self._kernels.linear(self._mixed, block.projection[0], self._change)
        self._share.join(self._change)

    def _attend_many(self, keys: Tensor, values: Tensor, scale: float) -> None:
        """In float32, where scores cannot overflow, and which a CPU without bf16 is fast at."""
        (batch, heads, tokens, width), length = self._query.shape, self._positions.shape[1]
        softmax = ops.kernel_for("masked_softmax", keys.device, torch.float32)
        keys, values = keys[:, :, :length].float(), values[:, :, :length].float()
        mixed = self._mixed.view(batch, tokens, heads, width).transpose(1, 2)
        for first in range(0, tokens, _QUERIES):
            span, seen = (
                slice(first, first + _QUERIES),
                min(length, length - tokens + first + _QUERIES),
            )
            scores = (self._query[:, :, span].float() @ keys[:, :, :seen].mT).contiguous()
            softmax(scores, scale, self._slopes, self._positions[:, :seen].contiguous())
            mixed[:, :, span] = scores @ values[:, :, :seen]

    def _mlp(self, block: Parts) -> None:
        self._kernels.linear(self._normed, block.up[0], self._inner)
        self._kernels.bias_gelu(self._inner, block.up[1])
        self._kernels.linear(self._inner, block.down[0], self._change)
        self._share.join(self._change)
