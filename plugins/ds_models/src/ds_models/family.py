"""Where a family of decoders keeps its parts, and how its arithmetic differs from Llama's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Family:
    """The defaults are Llama's. Names are attributes of the bare model, a layer, or its parts."""

    model_type: str  # as in config.json
    base: str  # the bare model's class
    _: KW_ONLY
    module: str = ""  # that defines its classes, unless it is transformers' for this `model_type`
    wrappers: tuple[str, ...] = ()  # types of vision models that hold it as `language_model`
    # Settings of the config, each with the only value, besides None, that can be served
    fixed: Mapping[str, object] = field(default_factory=dict)

    layers: str = "layers"
    embedding_multiplier: str | None = None
    embedding_norm: str | None = None
    residual_multiplier: str | None = None  # of what each half of a layer adds
    final_norm: str = "norm"
    logit_scale: Callable[[Any], float] = lambda config: 1.0
    logit_softcap: Callable[[Any], float | None] = lambda config: None

    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # an RMSNorm scales by this plus its weight
    norm_keeps_dtype: bool = False  # its result has its input's dtype, whatever its weight's

    attention_norm: str | None = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one layer that stacks all three
    interleaved: bool = False  # the stack runs by head, and then by query, key and value
    qk_norms: Literal["none", "each head", "all heads"] = "none"
    positions: Literal["rotary", "rotary by layer type", "learned", "alibi"] = "rotary"
    rotates: str | None = None  # the attention's flag, if some layers do not
    scale: str = "scaling"
    query_scale: Callable[[Any, Any], Any] | None = None  # from the config and `position_ids`
    windows: Literal["never", "every layer", "by layer type"] = "never"
    o_proj: str = "o_proj"
    attention_output_norm: str | None = None

    mlp_norm: str | None = "post_attention_layernorm"
    gated: bool = True
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one layer, which stacks both if gated
    activation: str = "act_fn"
    down: str = "down_proj"
    mlp_output_norm: str | None = None
    inner_size: Callable[[Any], int] = lambda config: config.intermediate_size
    expert_size: Callable[[Any], int] | None = None  # if a layer's MLP may be a mixture

    @property
    def home(self) -> str:
        return self.module or f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def base_class(self) -> Any:
        return getattr(import_module(self.home), self.base)


def head_shape(config: Any) -> tuple[int, int, int]:
    """The whole model's query heads and key heads, and the size of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
