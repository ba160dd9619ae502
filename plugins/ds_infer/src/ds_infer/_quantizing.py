"""Replacing a model's float matrices with quantized ones, a layer at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import ds_accel
from ds_accel.contracts import op_named
from ds_infer._families import Family, head_shape
from ds_infer._ops.formats import BITS, LARGEST_WEIGHT
from ds_infer._quantized import (
    Layout,
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedModule,
    refuse_saving,
)
from ds_infer._share import Share, as_rows

_HEAD_FORMAT = "int8"  # every logit's error goes straight into the output
_EMBEDDINGS = ("Embedding", "Gemma3TextScaledWordEmbedding")


def check(model: Any, format: object) -> None:
    if not isinstance(format, str) or format not in BITS:
        raise ValueError(f'quantize must be "int8", "int4" or None, not {format!r}')
    embedding, head = model.get_input_embeddings(), getattr(model, "lm_head", None)
    kind = type(embedding)
    is_stock = kind.__name__ in _EMBEDDINGS and kind.__module__.startswith(
        ("torch", "transformers")
    )
    if not is_stock or "forward" in vars(embedding) or embedding.max_norm is not None:
        raise TypeError(f"the embedding is a customized {kind.__name__}; it cannot be quantized")
    if head is not None and (type(head) is not nn.Linear or "forward" in vars(head)):
        raise TypeError(f"lm_head is a customized {type(head).__name__}; it cannot be quantized")
    for name, module in {"the embedding": embedding, "lm_head": head}.items():
        if module is not None and not isinstance(module.weight, nn.Parameter):
            raise TypeError(f"the weight of {name} is computed, so it cannot be quantized")


def check_weights(params: Iterable[tuple[str, Tensor]]) -> None:
    for name, param in params:
        for extreme in map(float, param.detach().aminmax() if param.ndim > 1 else ()):
            if not abs(extreme) <= LARGEST_WEIGHT:
                raise ValueError(
                    f"{name} has a weight of {extreme:g}; only finite weights "
                    f"up to {LARGEST_WEIGHT:g} can be quantized"
                )


def quantize_embedding_and_head(
    model: Any, device: torch.device, load: Callable[[nn.Module], None]
) -> None:
    embedding, head = model.get_input_embeddings(), getattr(model, "lm_head", None)
    is_tied = head is not None and head.weight is embedding.weight
    load(embedding)
    embedding.register_buffer("like", embedding.weight.data.new_empty(0), persistent=False)
    _quantize(embedding, QuantizedEmbedding, _HEAD_FORMAT, device, {"weight": embedding.weight})
    if head is not None and is_tied:
        shared = {name: getattr(embedding, name) for name in embedding.stored()}
        _become(head, QuantizedLinear, _HEAD_FORMAT, embedding.layouts, shared)
    elif head is not None:
        load(head)
        _quantize(head, QuantizedLinear, _HEAD_FORMAT, device, {"weight": head.weight})


def quantize_layer(
    layer: Any, config: Any, family: Family, share: Share, format: str, device: torch.device
) -> None:
    """The layer holds only this rank's share. Routers are small and sensitive, and stay floats."""
    heads, kv_heads, head_dim = head_shape(config)
    query, key = ((s.stop - s.start) * head_dim for s in share.own_heads(heads, kv_heads))
    inner_size = share.own_count(family.inner_size(config))
    stacks: dict[str, tuple[int, ...]] = {}
    if len(family.qkv) == 1 and not family.interleaved:
        stacks[f"{family.attention}.{family.qkv[0]}"] = query, key, key
    if len(family.up) == 1 and family.gated:
        stacks[f"mlp.{family.up[0]}"] = inner_size, inner_size
    for path, module in layer.named_modules():
        if type(module) is family.linear:
            matrices = {"weight": as_rows(module)}
            _quantize(module, QuantizedLinear, format, device, matrices, stacks.get(path))
        elif path == "mlp.experts" and not isinstance(module, QuantizedExperts):
            matrices = {name: getattr(module, name) for name in ("gate_up_proj", "down_proj")}
            _quantize(module, QuantizedExperts, format, device, matrices)


def finish(model: Any) -> None:
    # Loaded weights are views of their file, all of which stays in memory while any one does.
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.clone()
    ds_accel.get_accelerator().empty_cache()
    vars(model)["save_pretrained"] = vars(model.base_model)["save_pretrained"] = refuse_saving


def _quantize(
    module: nn.Module,
    kind: type[QuantizedModule],
    format: str,
    device: torch.device,
    matrices: dict[str, Tensor],
    stacked: tuple[int, ...] | None = None,
) -> None:
    layouts, quantize = {}, op_named(f"quantize[{format}]")
    params: dict[str, nn.Parameter] = {}
    for name, weight in matrices.items():
        *experts, outputs, inputs = weight.shape
        layouts[name] = layout = Layout(stacked or (outputs,), inputs, tuple(experts))
        with torch.inference_mode(False):
            made = {
                part: nn.Parameter(torch.empty(shape, dtype=dtype, device=device), False)
                for part, (shape, dtype) in layout.stored(name, format).items()
            }
        for expert in itertools.product(*map(range, experts)):
            codes, scales = (param.data[expert].split(layout.panels) for param in made.values())
            for index, rows in enumerate(weight.data[expert].split(layout.outputs)):
                quantize(rows.to(device), codes=codes[index], scales=scales[index])
        params |= made
    _become(module, kind, format, layouts, params)


def _become(
    module: nn.Module,
    kind: type[QuantizedModule],
    format: str,
    layouts: dict[str, Layout],
    params: dict[str, nn.Parameter],
) -> None:
    """The module changes its class, so that its hooks, its bias and references to it all stay."""
    for name in layouts:
        delattr(module, name)
    module.__class__ = kind
    vars(module).update(format=format, layouts=layouts)
    for name, param in params.items():
        module.register_parameter(name, param)
