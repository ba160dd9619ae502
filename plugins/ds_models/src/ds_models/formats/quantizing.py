"""Replacing a model's float matrices with quantized ones, a layer at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import ds_accel
from ds_accel.contracts import op_named
from ds_models import families, stock
from ds_models.family import Family, member, tables_of
from ds_models.formats import FORMATS, state_dicts
from ds_models.formats.lora import adapt_experts
from ds_models.formats.modules import (
    Layout,
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedModule,
    as_rows,
    refuse_saving,
)
from ds_models.formats.panels import LARGEST_WEIGHT
from ds_models.parts import DeltaRule, ShortConv

_HEAD_FORMAT = "int8"  # every logit's error goes straight into the output


def check_format(format: object) -> None:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f'quantize must be "int8", "int4" or None, not {format!r}')


def check_model(model: Any) -> None:
    if any(isinstance(module, QuantizedModule) for module in model.modules()):
        raise ValueError("the model is already quantized")
    embedding, head = model.get_input_embeddings(), getattr(model, "lm_head", None)
    found = families.decoder_of(model)
    for table in tables_of(*found) if found else ():
        if not stock.is_lookup(table):
            kind = type(table).__name__
            raise TypeError(f"the embedding is a customized {kind}; it cannot be quantized")
    if head is not None and (type(head) is not nn.Linear or "forward" in vars(head)):
        raise TypeError(f"lm_head is a customized {type(head).__name__}; it cannot be quantized")
    for name, module in {"the embedding": embedding, "lm_head": head}.items():
        if module is not None and not isinstance(module.weight, nn.Parameter):
            raise TypeError(f"the weight of {name} is computed, so it cannot be quantized")


def check_weights(model: nn.Module, part: nn.Module) -> None:
    path = next(name for name, module in model.named_modules() if module is part)
    for name, param in part.named_parameters(path):
        for extreme in map(float, param.detach().aminmax() if param.ndim > 1 else ()):
            if not abs(extreme) <= LARGEST_WEIGHT:
                raise ValueError(
                    f"{name} has a weight of {extreme:g}; only finite weights "
                    f"up to {LARGEST_WEIGHT:g} can be quantized"
                )


def quantize(
    model: Any, format: str, device: torch.device, complete: Callable[[nn.Module], None]
) -> None:
    """`complete` is given each part just before it is quantized, and at last the whole model."""
    found = families.decoder_of(model)
    assert found is not None
    base, family = found
    _quantize_ends(model, device, complete)
    for table in tables_of(base, family)[1:]:
        complete(table)
        _quantize_table(table, device)
    for layer in getattr(base, family.layers):
        complete(layer)
        _quantize_layer(layer, family, format, device)
    complete(model)
    # Loaded weights are views of their file, all of which stays in memory while any one does.
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.clone()
    ds_accel.get_accelerator().empty_cache()
    state_dicts.guard(model)
    vars(model)["save_pretrained"] = vars(base)["save_pretrained"] = refuse_saving


def _quantize_ends(model: Any, device: torch.device, load: Callable[[nn.Module], None]) -> None:
    embedding, head = model.get_input_embeddings(), getattr(model, "lm_head", None)
    is_tied = head is not None and head.weight is embedding.weight
    load(embedding)
    if head is not None and is_tied:
        load(head)
    _quantize_table(embedding, device)
    if head is not None and is_tied:
        shared = {name: getattr(embedding, name) for name in embedding.stored()}
        _become(head, QuantizedLinear, _HEAD_FORMAT, embedding.layouts, shared)
    elif head is not None:
        load(head)
        _quantize(head, QuantizedLinear, _HEAD_FORMAT, device, {"weight": head.weight})


def _quantize_table(table: Any, device: torch.device) -> None:
    table.register_buffer("like", table.weight.data.new_empty(0), persistent=False)
    _quantize(table, QuantizedEmbedding, _HEAD_FORMAT, device, {"weight": table.weight})


def quantized_in(layer: Any, family: Family) -> list[nn.Module]:
    """The modules of a float layer that are quantized."""
    floats, experts = (
        _gates(layer, family),
        family.experts and member(layer, family.experts.experts),
    )
    linears = [m for m in layer.modules() if type(m) in (nn.Linear, Conv1D) and m not in floats]
    return [*linears, experts] if isinstance(experts, nn.Module) else linears


def _quantize_layer(layer: Any, family: Family, format: str, device: torch.device) -> None:
    stacks = _stacks(layer, family)
    for module in quantized_in(layer, family):
        if isinstance(module, nn.Linear | Conv1D):
            matrices = {"weight": as_rows(module)}
            _quantize(module, QuantizedLinear, format, device, matrices, stacks.get(module))
        else:
            matrices = {name: getattr(module, name) for name in ("gate_up_proj", "down_proj")}
            _quantize(module, QuantizedExperts, format, device, matrices)
            parent = next(each for each in layer.modules() if module in each.children())
            parent.register_forward_pre_hook(adapt_experts)


def _stacks(layer: Any, family: Family) -> dict[nn.Module, tuple[int, ...]]:
    """From the shapes, since the layer may hold only one rank's share."""
    stacks: dict[nn.Module, tuple[int, ...]] = {}
    if len(family.qkv) == 1 and not family.interleaved:
        qkv = member(layer, f"{family.attention}.{family.qkv[0]}")
        query = as_rows(member(layer, f"{family.attention}.{family.o_proj}")).shape[1]
        stacks[qkv] = query, *[(len(as_rows(qkv)) - query) // 2] * 2
    if len(family.up) == 1 and family.gated:
        gate_up = member(layer, f"{family.mlp}.{family.up[0]}")
        stacks[gate_up] = (len(as_rows(gate_up)) // 2,) * 2
    if isinstance(conv := family.recurrent, ShortConv) and member(layer, conv.name):
        in_proj = member(layer, f"{conv.name}.{conv.in_proj}")
        stacks[in_proj] = (len(as_rows(in_proj)) // 3,) * 3
    return stacks


def _gates(layer: Any, family: Family) -> list[nn.Module]:
    """Routers, and gates with one value for a head, are small and sensitive. They stay floats."""
    paths = [f"{family.attention}.{family.attention_gate}"] * (
        family.attention_gate not in family.qkv
    )
    if family.experts:
        paths += [f"{family.experts.router}.proj", family.experts.shared_gate or ""]
    if isinstance(rule := family.recurrent, DeltaRule):
        paths += [f"{rule.name}.{rule.decay}", f"{rule.name}.{rule.beta}"]
    return [member(layer, path) for path in paths]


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
    if stock.has_optional_forward(module):  # which is for floats
        del vars(module)["forward"]
    module.__class__ = kind
    vars(module).update(format=format, layouts=layouts)
    for name, param in params.items():
        module.register_parameter(name, param)
