"""The buffers of a step, and the calls that all of its parts make."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_infer._decoder import Decoder, Linear, Norm
from ds_infer._kernels import Call, Kernels
from ds_infer._share import Share
from ds_models.formats.matrices import Quantized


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


class Workspace:
    """Each part of a block reads `normed`, and leaves what it adds to `residual` in `change`.

    The residual and the other inputs are kept apart from those of a workspace with another `name`.
    """

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        share: Share,
        buffers: Buffers,
        rows: int,
        rotary_dims: tuple[int, ...],
        name: str = "",
    ) -> None:
        self.decoder, self.rows, self.bind = decoder, rows, kernels.bind
        self._kernels, self._share, self._buffers = kernels, share, buffers
        self.residual = self.wide(f"{name}residual", decoder.hidden_size)
        self.rotations = [
            self.wide(f"{name}rotation {kind}", 2 * size).view(2, rows, size)
            for kind, size in enumerate(rotary_dims)
        ]
        self.query_scales = self.wide(f"{name}query scales", 1)
        size = len(decoder.layer_embedding.norm.weight) if decoder.layer_embedding else 0
        by_row = self.buffer(f"{name}layer inputs", len(decoder.blocks) * size)
        self.layer_inputs = by_row.view(len(decoder.blocks), rows, size)
        self.normed = self.buffer("normed", decoder.hidden_size)
        self.change = self.buffer("change", decoder.hidden_size)

    def buffer(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._buffers.get(name, dtype or self.decoder.dtype, self.rows, size)

    def wide(self, name: str, size: int) -> Tensor:
        return self.buffer(name, size, torch.float32)

    def multiply(self, x: Tensor, layer: Linear, out: Tensor) -> Iterator[Call]:
        """The op that follows adds the bias."""
        multiply, weight = self._kernels.multiply, layer.weight
        if layer.adapter is None or not isinstance(weight, Quantized):
            yield multiply(x, weight, out)
            return
        low = self.buffer("low rank", len(layer.adapter.a))[: len(x)]
        yield from (multiply(x, layer.adapter.a, low), multiply(low, layer.adapter.b, out))
        stored = {"codes": weight.codes, "scales": weight.scales}
        yield self.bind(f"add_linear[{weight.format}]", x=x, **stored, out=out)

    def project(self, x: Tensor, layer: Linear, name: str) -> Generator[Call, None, Tensor]:
        """With its bias."""
        out = self.buffer(name, layer.outputs)
        yield from self.multiply(x, layer, out)
        if layer.bias is not None:
            yield partial(out.add_, layer.bias)
        return out

    def rms_norm(self, norm: Norm, residual: Tensor, out: Tensor, **added: Any) -> Call:
        """Of each piece of a row that is as long as the norm."""
        scaling = {"weight": norm.weight, "eps": norm.eps, "offset": norm.offset}
        residual, out = (each.view(-1, len(norm.weight)) for each in (residual, out))
        return self.bind("add_rms_norm", residual=residual, **scaling, **added, out=out)

    def normalize(self, norm: Norm | None, x: Tensor, bias: Tensor | None = None) -> Iterator[Call]:
        """In place, after the bias."""
        wide = x if norm is None else self.wide("wide", x.shape[1])
        if norm is not None:
            yield partial(wide.copy_, x)
        if bias is not None:
            yield partial(wide.add_, bias)
        if norm is not None:
            yield self.rms_norm(norm, wide, x)

    def join(self, partial_sums: Tensor) -> Iterator[Call]:
        if self._share.size > 1:
            yield partial(self._share.join, partial_sums)
