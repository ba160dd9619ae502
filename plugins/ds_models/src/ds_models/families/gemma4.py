"""Gemma 4, whose last layers use earlier layers' keys and values."""

from typing import Any

from ds_models.family import Family
from ds_models.parts import Experts, LayerInputs


def _key_sources(config: Any) -> list[int]:
    """A layer with no keys of its own takes those of the last layer of its type that has some."""
    types, own = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    last = {kind: index for index, kind in enumerate(types[:own])}
    return [*range(own), *(last[kind] for kind in types[own : config.num_hidden_layers])]


def _miniature(config: Any) -> dict[str, Any]:
    """Scores are not scaled, so large heads would magnify every rounding."""
    types = list(dict.fromkeys(config.layer_types))
    return {
        **{"num_hidden_layers": 2 * len(types), "layer_types": types * 2},
        "num_kv_shared_layers": len(types) * bool(config.num_kv_shared_layers),
        "hidden_size_per_layer_input": min(6, config.hidden_size_per_layer_input or 0),
        "vocab_size_per_layer_input": 64,
        "head_dim": 8,
    }


FAMILY = Family(
    "gemma4_text",
    "Gemma4TextModel",
    module="transformers.models.gemma4.modeling_gemma4",
    wrappers=("gemma4",),
    placeholders=("image_token_id", "video_token_id", "audio_token_id"),
    fixed={"output_router_logits": False},
    by_layer=("head_dim", "num_key_value_heads"),
    miniature=_miniature,
    layer_inputs=LayerInputs(),
    layer_multiplier="layer_scalar",
    logit_softcap=lambda config: config.get_text_config().final_logit_softcapping,
    norm_keeps_dtype=True,
    key_sources=_key_sources,
    qk_norms="each head",
    value_norm="v_norm",
    positions="rotary by layer type",
    windows="by layer type",
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    experts=Experts(
        experts="experts",
        router="router",
        router_is_scaled=True,
        input_norm="pre_feedforward_layernorm_2",
        output_norm="post_feedforward_layernorm_2",
        shared="mlp",
        shared_norm="post_feedforward_layernorm_1",
    ),
)
