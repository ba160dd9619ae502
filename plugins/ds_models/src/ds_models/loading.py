"""`load`: reading a model's weights, with its adapter's, a layer at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ds_accel.tensors import FLOATS, move_in_place
from ds_accel.weights import Source, convert, match
from ds_models import _internals, families, hub
from ds_models.formats import quantizing
from ds_models.pretrained import Pretrained

_HOST = torch.device("cpu")


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    *,
    base: str | None = None,
) -> Any:
    """A transformers language model on the host, in evaluation mode, by default in its own dtype.

    An adapter is merged into its base, or into `base`. With `quantize`, which is "int8" or "int4",
    the whole model is never held in floats. Weights that do not fit raise `DsAccelError`.
    """
    check_options(dtype, quantize)
    return load_merged(Pretrained(name_or_folder, base), dtype, quantize)


def check_options(dtype: torch.dtype | None, quantize: str | None) -> None:
    if dtype not in (None, *FLOATS):
        raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
    if quantize is not None:
        quantizing.check_format(quantize)


def load_merged(
    pretrained: Pretrained,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    device: torch.device = _HOST,
    shard: Callable[[nn.Module], None] = lambda layer: None,
    *,
    adapter: Literal["merge", "keep", "ignore"] = "merge",
) -> Any:
    """`shard` is given each layer once it has its weights, before they are quantized.

    To keep an adapter leaves plain LoRA factors beside quantized matrices, and merges the rest.
    """
    with hub.using(pretrained.name):
        if quantize:
            pretrained.require_quantizable()
        reader = _Reader(pretrained, dtype, mapped=not quantize)
        model, merge = reader.model, None
        if pretrained.adapter and adapter != "ignore":
            from ds_models.adapters import merger

            merge = merger(reader.with_adapter(is_trainable=False))

        def complete(part: nn.Module) -> None:
            reader.read(part)
            keeps = adapter == "keep" and quantize and part in reader.layers
            kept = quantizing.quantized_in(part, pretrained.family) if keeps else []  # type: ignore[arg-type]
            if merge:
                merge(part, kept)
            if part in reader.layers:
                shard(part)
            if quantize and part is not model:
                quantizing.check_weights(model, part)

        if quantize:
            quantizing.quantize(model, quantize, device, complete)
        else:
            for part in (*reader.layers, model):
                complete(part)
        for param in model.parameters():  # on an outside vendor's device, `to` would untie them
            param.requires_grad_(param.is_floating_point() and not quantize)
            if param.device != device:
                move_in_place(param, device, param.dtype)
    return model.to(device).eval()


def load_unmerged(
    pretrained: Pretrained,
    dtype: torch.dtype,
    is_trainable: bool = False,
    quantize: str | None = None,
) -> Any:
    """On the host. For an adapter, this is peft's model."""
    with hub.using(pretrained.name):
        if quantize:
            model = load_merged(pretrained, dtype, quantize, adapter="ignore")
            return (
                pretrained.adapter.wrap(model, is_trainable).eval() if pretrained.adapter else model
            )
        reader = _Reader(pretrained, dtype, mapped=True)
        reader.read(reader.model)
        return (reader.with_adapter(is_trainable) if pretrained.adapter else reader.model).eval()


class _Reader:
    """Making one accounts for every stored tensor, and reads those that are not matrices."""

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype | None, mapped: bool) -> None:
        self._adapter = adapter = pretrained.adapter
        dtype = dtype or pretrained.stored_dtype()
        with _HOST:
            model = pretrained.unloaded(dtype, not (adapter and adapter.is_for_text_alone))
        found = families.decoder_of(model)
        self.model, self.layers = model, list(getattr(found[0], found[1].layers)) if found else []
        state = model.state_dict(keep_vars=True)
        names: dict[Tensor, list[str]] = {}
        for name, tensor in state.items():
            names.setdefault(tensor, []).append(name)

        def named(patterns: list[str]) -> set[Tensor]:
            return {t for name, t in state.items() if any(re.search(p, name) for p in patterns)}

        for tensor in named(_internals.kept_in_fp32(model, dtype)):
            tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
        computed = named(_internals.may_be_missing(model)) - {*model.parameters()}
        stored = convert(model, pretrained.files.tensors(mapped), state.keys())
        try:
            self._waiting: dict[Tensor, Source] = match(stored, names, computed)
        except ValueError as error:
            raise ValueError(f"its weights do not fit its configuration: {error}") from None
        for tensor in [tensor for tensor in self._waiting if tensor.ndim < 2]:
            self._read(tensor, copy=True)

    def read(self, part: nn.Module) -> None:
        for tensor in (*part.parameters(), *part.buffers()):
            if tensor in self._waiting:
                self._read(tensor, copy=False)

    def with_adapter(self, is_trainable: bool) -> Any:
        """The adapter may replace the embedding and the head, so those are read before it."""
        model, adapter = self.model, self._adapter
        assert adapter is not None
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for part in [model] if adapter.reads_base else ends:
            self.read(part)
        return adapter.wrap(model, is_trainable)

    def _read(self, tensor: Tensor, copy: bool) -> None:
        tensor.data = self._waiting.pop(tensor).read(None).to(tensor.dtype, copy=copy).contiguous()
        _internals.mark_loaded(tensor)
