"""`load`: reading a model's weights, with its adapter's, a layer at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_accel.tensors import FLOATS, move_in_place
from ds_accel.weights import Source, convert, match
from ds_models import _internals, families, hub
from ds_models.formats import quantizing, stored
from ds_models.formats.modules import QuantizedModule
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
    the whole model is never held in floats. One that was saved quantized opens as it is.
    Weights that do not fit raise `DsAccelError`.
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
    rounding: Callable[[Any], quantizing.Rounding] | None = None,
) -> Any:
    """`shard` is given each layer once it has its weights, before they are quantized.

    To keep an adapter leaves plain LoRA factors beside quantized matrices, and merges the rest.
    `rounding` is given the model before its weights are read.
    """
    quantize = quantize or (pretrained.base_format if pretrained.quantization else None)
    with hub.using(pretrained.name):
        if quantize:
            pretrained.require_quantizable(quantize)
        if pretrained.quantization:
            model = _open_quantized(pretrained, dtype, adapter != "ignore")
        else:
            model = _read_floats(pretrained, dtype, quantize, device, shard, adapter, rounding)
        if pretrained.adapter and adapter != "ignore":  # a further adapter records this as its base
            model.name_or_path = model.config.name_or_path = pretrained.name
        for param in model.parameters():  # on an outside vendor's device, `to` would untie them
            param.requires_grad_(param.is_floating_point() and not quantize)
            if param.device != device:
                move_in_place(param, device, param.dtype)
    return model.to(device).eval()


def _read_floats(
    pretrained: Pretrained,
    dtype: torch.dtype | None,
    quantize: str | None,
    device: torch.device,
    shard: Callable[[nn.Module], None],
    adapter: str,
    rounding: Callable[[Any], quantizing.Rounding] | None,
) -> Any:
    """A part at a time, each of which is merged, sharded and quantized before the next."""
    reader = _Reader(pretrained, dtype, mapped=not quantize)
    model, merge = reader.model, reader.merger() if adapter != "ignore" else None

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
        quantizing.quantize(model, rounding(model) if rounding else quantize, device, complete)
    else:
        for part in (*reader.layers, model):
            complete(part)
    return model


def _open_quantized(pretrained: Pretrained, dtype: torch.dtype | None, adapts: bool) -> Any:
    """Its codes stay in the file, which is mapped."""
    stored.check_files(pretrained.files, pretrained.quantization or {})
    reader = _Reader(pretrained, dtype, mapped=True)
    reader.read(model := reader.model)
    assert reader.placeholders is not None
    reader.placeholders.fill()
    if adapts and (merge := reader.merger()):
        inside = [module for layer in reader.layers for module in layer.modules()]
        try:
            merge(model, [module for module in inside if isinstance(module, QuantizedModule)])
        except DsAccelError:
            pretrained.require_floats("merged with an adapter of this kind")
    return model


def load_without_layers(pretrained: Pretrained, dtype: torch.dtype) -> Any:
    """The float model, with any adapter merged. The matrices of its layers hold nothing."""
    with hub.using(pretrained.name):
        reader = _Reader(pretrained, dtype, mapped=False)
        merge, inside = reader.merger(), {m for layer in reader.layers for m in layer.modules()}
        for part in (*quantizing.decoder_of(reader.model)[0].children(), reader.model.lm_head):
            if inside.isdisjoint(part.modules()):
                reader.read(part)
                if merge:
                    merge(part, [])
    return reader.model.eval()


def load_unmerged(
    pretrained: Pretrained,
    dtype: torch.dtype,
    is_trainable: bool = False,
    quantize: str | None = None,
) -> Any:
    """On the host. For an adapter, this is peft's model."""
    with hub.using(pretrained.name):
        if quantize or pretrained.quantization:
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
        settings = pretrained.quantization
        self.placeholders = stored.Placeholders(model, settings, dtype) if settings else None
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
        sources = convert(model, pretrained.files.tensors(mapped), state.keys())
        try:
            self._waiting: dict[Tensor, Source] = match(sources, names, computed)
        except ValueError as error:
            raise ValueError(f"its weights do not fit its configuration: {error}") from None
        for tensor in [tensor for tensor in self._waiting if tensor.ndim < 2]:
            self._read(tensor, copy=True)

    def read(self, part: nn.Module) -> None:
        for tensor in (*part.parameters(), *part.buffers()):
            if tensor in self._waiting:
                self._read(tensor, copy=False)

    def merger(self) -> Callable[[nn.Module, list[nn.Module]], None] | None:
        if self._adapter is None:
            return None
        from ds_models.adapters import merger  # peft is slow to import

        return merger(self.with_adapter(is_trainable=False))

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
