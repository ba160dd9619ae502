"""Where a family of decoders keeps its parts, and how its arithmetic differs from Llama's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Any, Literal

from ds_models.parts import DeltaRule, Experts, LayerInputs, ShortConv


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults are Llama's. Names are attributes of the bare model, a layer, or its parts."""

    model_type: str  # as in config.json
    base: str  # the bare model's class
    _: KW_ONLY
    module: str = ""  # that defines its classes, unless it is transformers' for this `model_type`
    wrappers: tuple[str, ...] = ()  # types of vision models that hold it as `language_model`
    placeholders: tuple[str, ...] = ()  # a wrapper's settings: tokens that it embeds as padding
    # Settings of the config, each with the only value, besides None, that can be served
    fixed: Mapping[str, object] = field(default_factory=dict)
    by_layer: tuple[str, ...] = ()  # settings that the config's `per_layer_config` may vary
    # From the config, the settings that make the parts below small enough for a trial pass
    miniature: Callable[[Any], Mapping[str, object]] = lambda config: {}

    layers: str = "layers"
    embedding_multiplier: str | None = None
    embedding_norm: str | None = None
    residual_multiplier: str | None = None  # of what each half of a layer adds
    layer_inputs: LayerInputs | None = None
    layer_multiplier: str | None = None  # a buffer, which scales the residual after a layer
    final_norm: str = "norm"
    logit_scale: Callable[[Any], float] = lambda config: 1.0
    logit_softcap: Callable[[Any], float | None] = lambda config: None

    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # an RMSNorm scales by this plus its weight
    norm_keeps_dtype: bool = False  # its result has its input's dtype, whatever its weight's

    attention_norm: str | None = "input_layernorm"
    recurrent: DeltaRule | ShortConv | None = None  # what some layers have in place of attention
    attention: str = "self_attn"
    # Or one layer that stacks all three. Where the last is None, the values are the raw keys.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    # From the config, the layer whose keys and values each layer uses
    key_sources: Callable[[Any], list[int]] = lambda config: [*range(config.num_hidden_layers)]
    interleaved: bool = False  # the stack runs by head, and then by query, key and value
    qk_norms: Literal["none", "each head", "all heads"] = "none"
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    value_norm: str | None = None  # of each head
    positions: Literal["rotary", "rotary by layer type", "learned", "alibi"] = "rotary"
    rotates: str | None = None  # the attention's flag, if some layers do not
    scale: str = "scaling"
    query_scale: Callable[[Any, Any], Any] | None = None  # from the config and `position_ids`
    windows: Literal["never", "every layer", "by layer type"] = "never"
    # Its sigmoid scales each head's output. If it is the queries' layer, a gate follows each query.
    attention_gate: str | None = None
    o_proj: str = "o_proj"
    attention_output_norm: str | None = None

    mlp_norm: str | None = "post_attention_layernorm"
    mlp: str = "mlp"
    gated: bool = True
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one layer, which stacks both if gated
    activation: str | None = "act_fn"  # or None, for SiLU as a function
    down: str = "down_proj"
    mlp_output_norm: str | None = None
    experts: Experts | None = None

    @property
    def home(self) -> str:
        return self.module or f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def base_class(self) -> Any:
        return getattr(import_module(self.home), self.base)


def head_shape(config: Any, layer: int = 0) -> tuple[int, int, int]:
    """A whole layer's query heads and key heads, and the size of each."""
    config = config.per_layer_config[layer]
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


def member(parent: Any, path: str | None) -> Any:
    """What lies at a dotted path, or None."""
    for name in (path or "").split("."):
        parent = getattr(parent, name, None)
    return parent


def without_placeholders(ids: Any, config: Any, family: Family) -> Any:
    """`config` is the whole model's."""
    for name in family.placeholders:
        if (token := getattr(config, name, None)) is not None:
            ids = ids.masked_fill(ids == token, config.get_text_config().pad_token_id)
    return ids


def tables_of(base: Any, family: Family) -> list[Any]:
    """The bare model's embeddings of tokens: its own, and any that it has for its layers."""
    by_layer = family.layer_inputs and member(base, family.layer_inputs.embedding)
    return [base.get_input_embeddings(), *[by_layer] * (by_layer is not None)]
