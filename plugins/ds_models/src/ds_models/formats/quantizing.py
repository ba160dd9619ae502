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
from ds_models.formats.matrices import Quantized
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

Layouts = dict[nn.Module, dict[str, Layout]]
HEAD_FORMAT = "int8"  # every logit's error goes straight into the output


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


class Rounding:
    """How a model's layers are quantized. This takes the nearest codes, all in one format."""

    def __init__(self, format: str) -> None:
        self.format = format

    def begin(self, layer: nn.Module) -> None:
        """Each layer comes here in its turn, while it has its float weights."""

    def format_of(self, module: nn.Module) -> str:
        return self.format

    def round(
        self, module: nn.Module, name: str, expert: int, rows: Tensor, out: Quantized
    ) -> None:
        """Fills `out` from rows of the module's matrix of this name."""
        quantize = op_named(f"quantize[{out.format}]")
        quantize(rows.to(out.codes.device), codes=out.codes, scales=out.scales)


def quantize(
    model: Any,
    rounding: str | Rounding,
    device: torch.device,
    complete: Callable[[nn.Module], None],
) -> None:
    """`complete` is given each part just before it is quantized, and at last the whole model."""
    rounding = Rounding(rounding) if isinstance(rounding, str) else rounding
    base, family = decoder_of(model)
    embedding, head = model.get_input_embeddings(), getattr(model, "lm_head", None)
    is_tied = head is not None and head.weight is embedding.weight
    for end, layouts in layouts_of_ends(model).items():
        complete(end)
        if end is embedding and is_tied:
            complete(head)  # type: ignore[arg-type]  # which may have an adapter, or a bias
        if end is head and is_tied:
            tie(head, embedding)
        else:
            _quantize(end, layouts, Rounding(HEAD_FORMAT), device)
    for layer in getattr(base, family.layers):
        complete(layer)
        rounding.begin(layer)
        for module, layouts in layouts_in(layer, family).items():
            _quantize(module, layouts, rounding, device)
    complete(model)
    # Loaded weights are views of their file, all of which stays in memory while any one does.
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.clone()
    ds_accel.get_accelerator().empty_cache()
    finish(model)


def finish(model: Any) -> None:
    """Once all of its modules are quantized."""
    from ds_models.formats.stored import Saving  # which builds on this module

    base, _ = decoder_of(model)
    for parent in base.modules():
        if any(isinstance(child, QuantizedExperts) for child in parent.children()):
            parent.register_forward_pre_hook(adapt_experts)
    state_dicts.guard(model)
    vars(base)["save_pretrained"] = refuse_saving
    vars(model)["save_pretrained"] = Saving(model)


def decoder_of(model: Any) -> tuple[Any, Family]:
    found = families.decoder_of(model)
    assert found is not None
    return found


def layouts_of_ends(model: Any) -> Layouts:
    """Of a float model's embeddings, and then its head."""
    ends = *tables_of(*decoder_of(model)), getattr(model, "lm_head", None)
    return {
        end: {"weight": Layout((len(end.weight),), end.weight.shape[1])}
        for end in ends
        if end is not None
    }


def layouts_in(layer: Any, family: Family) -> Layouts:
    """Of the modules of a float layer that are quantized."""
    stacks, found = _stacks(layer, family), Layouts()
    for module in quantized_in(layer, family):
        for name, weight in _matrices(module).items():
            *experts, outputs, inputs = weight.shape
            layout = Layout(stacks.get(module, (outputs,)), inputs, tuple(experts))
            found.setdefault(module, {})[name] = layout
    return found


def _matrices(module: Any) -> dict[str, Tensor]:
    if hasattr(module, "gate_up_proj"):
        return {name: getattr(module, name).data for name in ("gate_up_proj", "down_proj")}
    return {"weight": as_rows(module) if isinstance(module, Conv1D) else module.weight.data}


def quantized_in(layer: Any, family: Family) -> list[nn.Module]:
    """The modules of a float layer that are quantized."""
    floats, experts = (
        _gates(layer, family),
        family.experts and member(layer, family.experts.experts),
    )
    linears = [m for m in layer.modules() if type(m) in (nn.Linear, Conv1D) and m not in floats]
    return [*linears, experts] if isinstance(experts, nn.Module) else linears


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
    module: nn.Module, layouts: dict[str, Layout], rounding: Rounding, device: torch.device
) -> None:
    format, matrices = rounding.format_of(module), _matrices(module)
    params = empty_params(layouts, format, device)
    for name, layout in layouts.items():
        stored = [params[part].data for part in layout.stored(name, format)]
        for expert in itertools.product(*map(range, layout.experts)):
            parts = (each[expert].split(layout.panels) for each in stored)
            stacked = matrices[name][expert].split(layout.outputs)
            for rows, codes, scales in zip(stacked, *parts, strict=True):
                out = Quantized(format, codes, scales, len(rows), layout.inputs)
                rounding.round(module, name, sum(expert), rows, out)
    become(module, format, layouts, params, next(iter(matrices.values())).dtype)


def empty_params(
    layouts: dict[str, Layout], format: str, device: torch.device
) -> dict[str, nn.Parameter]:
    with torch.inference_mode(False):
        return {
            part: nn.Parameter(torch.empty(shape, dtype=dtype, device=device), False)
            for name, layout in layouts.items()
            for part, (shape, dtype) in layout.stored(name, format).items()
        }


def tie(head: Any, embedding: Any) -> None:
    """To an embedding that is already quantized."""
    shared = {name: getattr(embedding, name) for name in embedding.stored()}
    become(head, embedding.format, embedding.layouts, shared, embedding.like.dtype)


def become(
    module: nn.Module,
    format: str,
    layouts: dict[str, Layout],
    params: dict[str, nn.Parameter],
    dtype: torch.dtype,
) -> None:
    """The module changes its class, so that its hooks, its bias and references to it all stay."""
    kind: type[QuantizedModule] = QuantizedLinear if "weight" in layouts else QuantizedExperts
    if isinstance(module, nn.Embedding):
        kind, like = QuantizedEmbedding, module.weight.data.new_empty(0, dtype=dtype)
        module.register_buffer("like", like, persistent=False)
    for name in layouts:
        delattr(module, name)
    if stock.has_optional_forward(module):  # which is for floats
        del vars(module)["forward"]
    vars(module).update(format=format, layouts=layouts, origin=(type(module), dtype))
    module.__class__ = kind
    for name, param in params.items():
        setattr(module, name, param)
