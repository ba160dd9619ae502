"""The parts that some families have and Llama lacks, each with the names of its members."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta rule after a short convolution, in place of a layer's attention."""

    name: str = "linear_attn"  # in the layer
    layer_type: str = "linear_attention"  # in the config's `layer_types`
    qkv: str = "in_proj_qkv"
    gate: str = "in_proj_z"
    decay: str = "in_proj_a"
    beta: str = "in_proj_b"
    conv: str = "conv1d"
    norm: str = "norm"
    out_proj: str = "out_proj"


@dataclass(frozen=True)
class ShortConv:
    """`C * conv(B * x)` in place of a layer's attention. `in_proj` stacks B, C and x."""

    name: str = "conv"
    layer_type: str = "conv"
    in_proj: str = "in_proj"
    conv: str = "conv"
    out_proj: str = "out_proj"


@dataclass(frozen=True)
class Experts:
    """Paths within a layer. One that has no `experts` is an ordinary layer."""

    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    # The router is a norm, a `scale`, a `proj` and a `per_expert_scale`, and reads the residual.
    router_is_scaled: bool = False
    input_norm: str | None = None  # of the residual, if the experts do not share the MLP's
    output_norm: str | None = None
    shared: str | None = None  # an MLP that every token goes through as well
    shared_gate: str | None = None  # whose sigmoid scales that MLP's output
    shared_norm: str | None = None


@dataclass(frozen=True)
class LayerInputs:
    """An embedding for each layer, which gates a third part of it."""

    # In the bare model
    embedding: str = "embed_tokens_per_layer"
    projection: str = "per_layer_model_projection"
    projection_scale: str = "per_layer_model_projection_scale"
    projection_norm: str = "per_layer_projection_norm"
    scale: str = "per_layer_input_scale"
    # In a layer
    gate: str = "per_layer_input_gate"
    activation: str = "act_fn"
    down: str = "per_layer_projection"
    output_norm: str = "post_per_layer_input_norm"
