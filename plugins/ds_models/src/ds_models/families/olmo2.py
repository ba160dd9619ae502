"""OLMo 2, whose norms follow attention and the MLP."""

from ds_models.family import Family

FAMILY = Family(
    "olmo2",
    "Olmo2Model",
    norm_keeps_dtype=True,
    attention_norm=None,
    qk_norms="all heads",
    attention_output_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_output_norm="post_feedforward_layernorm",
)
