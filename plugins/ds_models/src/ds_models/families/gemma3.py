"""Gemma 3, which has a norm on both sides of each half of a layer."""

from ds_models.family import Family

FAMILY = Family(
    "gemma3_text",
    "Gemma3TextModel",
    module="transformers.models.gemma3.modeling_gemma3",
    wrappers=("gemma3",),
    fixed={"use_bidirectional_attention": False, "attn_logit_softcapping": None},
    logit_softcap=lambda config: getattr(config, "final_logit_softcapping", None),
    norm_offset=1.0,
    norm_keeps_dtype=True,
    qk_norms="each head",
    positions="rotary by layer type",
    windows="by layer type",
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
