"""Reading the parts of a layer that take each token by itself."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from ds_infer._decoder import LayerInput, Linear, Mixture, Mlp, Router
from ds_infer._reading.members import Members
from ds_models.ops.experts import MAX_EXPERTS
from ds_models.parts import Experts, LayerInputs


def mlp(read: Members, module: nn.Module) -> Mlp:
    family = read.family
    inner_size = read.shape(read.child(module, family.down))[1]
    *gate, up = read.stacked(module, family.up, [inner_size] * (1 + family.gated))
    down = read.linear(module, family.down, read.hidden_size, inner_size)
    return Mlp(gate[0] if gate else None, up, read.activation(module, family.activation), down)


def mixture(read: Members, layer: nn.Module, names: Experts) -> Mixture:
    experts, hidden_size = read.child(layer, names.experts), read.hidden_size
    count, _, inner_size = read.shape(experts, "down_proj")
    read_router = _scaled_router if names.router_is_scaled else _router
    router = read_router(read, read.child(layer, names.router), count)
    if not 1 <= router.top_k <= count <= MAX_EXPERTS:
        raise ValueError(f"num_experts_per_tok={router.top_k} of {count} experts is not supported")
    return Mixture(
        router=router,
        input_norm=read.residual_norm(layer, names.input_norm),
        gate_up=read.experts(experts, "gate_up_proj", count, 2 * inner_size, hidden_size),
        activation=read.activation(experts, read.family.activation),
        down=read.experts(experts, "down_proj", count, hidden_size, inner_size),
        adapters=(read.adapter(experts, "gate_up_proj"), read.adapter(experts, "down_proj")),
        output_norm=read.optional_norm(layer, names.output_norm),
        shared=mlp(read, read.child(layer, names.shared)) if names.shared else None,
        shared_gate=read.linear(layer, names.shared_gate, 1) if names.shared_gate else None,
        shared_norm=read.optional_norm(layer, names.shared_norm),
    )


def layer_input(read: Members, layer: nn.Module, names: LayerInputs, size: int) -> LayerInput:
    return LayerInput(
        read.linear(layer, names.gate, size),
        read.activation(layer, names.activation),
        read.linear(layer, names.down, read.hidden_size, size),
        read.norm(layer, names.output_norm),
    )


def _router(read: Members, module: nn.Module, count: int) -> Router:
    if not type(module).__name__.endswith("TopKRouter"):
        raise TypeError(f"{read.names[module]} is a {type(module).__name__}, not a router")
    return Router(
        Linear(read.tensor(module, "weight", count, read.hidden_size), None),
        int(read.settings.read(module, "top_k")),
        not hasattr(module, "norm_topk_prob") or bool(read.settings.read(module, "norm_topk_prob")),
    )


def _scaled_router(read: Members, module: nn.Module, count: int) -> Router:
    norm = read.residual_norm(module, "norm")
    if norm is None or any(read.child(module, "norm").parameters()):
        raise read.skipped(read.child(module, "norm"))
    if (proj := read.linear(module, "proj", count)).bias is not None:
        raise ValueError(f"{read.names[module]}.proj has a bias, which is not supported")
    return Router(
        proj,
        int(read.setting("top_k_experts")),
        renormalize=True,
        norm=replace(norm, weight=read.tensor(module, "scale", read.hidden_size), offset=0.0),
        logit_scale=float(read.settings.read(module, "scalar_root_size")),
        expert_scales=read.tensor(module, "per_expert_scale", count),
    )
