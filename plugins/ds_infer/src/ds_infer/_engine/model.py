"""The model that an engine serves: loading or checking it, and noticing that it has changed."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import ds_accel
from ds_infer import _accelerate, _internals, _parallel, _positions, _sharding, _stock
from ds_infer._engine import head
from ds_infer._forward import FusedForward
from ds_infer._share import Share
from ds_models import Family, families, hub
from ds_models.formats import quantizing
from ds_models.loading import check_options, load_merged
from ds_models.pretrained import Pretrained

# What training may have left on in a config
_FOR_TRAINING = ("output_router_logits", "output_attentions", "output_hidden_states")


@dataclass
class Served:
    model: Any
    share: Share = field(default_factory=Share)
    fused: tuple[Any, Family] | None = None  # its bare text model, and its family
    notes: list[str] = field(default_factory=list)  # why it is not fused

    def examine(self) -> None:
        """Whatever the kernels would not compute runs on the model's own code."""
        model, self.fused = self.model, None
        if not families.of_config(model.config):
            self.notes = families.notes_on(model.config)
            return
        try:
            base, family = _stock.decoder_of(model)
            if isinstance(base.forward, FusedForward):
                FusedForward.check(base, family, self.share)
            else:
                _accelerate.check(model, self.share)
            head.check(model, base, family)
        except (TypeError, ValueError) as error:
            if self.share.size > 1:
                raise
            self.notes = [f"{error}, so the model runs on transformers' own code"]
            return
        _positions.restore_frequencies(base)
        self.fused, self.notes = (base, family), []

    def weights_state(self) -> list[object]:
        """An edit through `.data` leaves the version alone, so it reads them, as a token would."""
        params = [*self.model.parameters(), *(self.model.buffers() if self.fused else ())]
        sums = torch.stack([_checksum(param.data) for param in params]).tolist()
        return [sums, *((param.data_ptr(), _internals.version(param)) for param in params)]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.permute(tensor.dim_order()).reshape(-1).view(torch.uint8)
    is_aligned = len(data) % 8 == data.storage_offset() % 8 == 0
    return (data.view(torch.int64) if is_aligned else data).sum()


def loaded(
    pretrained: Pretrained, dtype: torch.dtype | None, quantize: str | None, is_parallel: bool
) -> Served:
    """A layer at a time, so that a rank never holds more than its share."""
    check_options(dtype, quantize)
    config, family = pretrained.config.get_text_config(), pretrained.family
    for each in (pretrained.config, config):
        each.update({name: False for name in _FOR_TRAINING if getattr(each, name, False)})
    device = ds_accel.get_accelerator().device()
    quantize = quantize or pretrained.base_format
    load = functools.partial(load_merged, pretrained, dtype, quantize, device)
    with hub.using(pretrained.name):
        if not is_parallel:
            return Served(load(adapter="keep"))
        pretrained.require_floats("split over ranks")
        if family is None:
            raise ValueError(f"its type is {config.model_type}, which cannot be split over ranks")
        share = _parallel.plan(config, [f"{pretrained.name} in {dtype} and {quantize}"])
        shard = functools.partial(_sharding.shard, config=config, family=family, share=share)
        return Served(load(shard), share)


def adopted(
    model: Any, dtype: torch.dtype | None, quantize: str | None, is_parallel: bool
) -> Served:
    """The model is moved, cast, quantized and split in place."""
    if not isinstance(model, nn.Module) or not hasattr(model, "generation_config"):
        raise TypeError(f"{type(model).__name__} is not a causal language model of transformers")
    check_options(dtype, quantize)
    if is_parallel:
        _accelerate.accelerate(model, True, dtype=dtype, quantize=quantize)
    elif quantize is not None:
        _stock.decoder_of(model)
        quantizing.check_model(model)
        quantizing.check_weights(model, model)
        quantizing.quantize(model, quantize, ds_accel.get_accelerator().device(), lambda part: None)
    _accelerate.place(model, dtype)
    found = families.decoder_of(model)
    is_accelerated = found and isinstance(found[0].forward, FusedForward)
    return Served(model, found[0].forward.share) if found and is_accelerated else Served(model)
