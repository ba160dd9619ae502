"""LFM3, which adds windows, a gate on each head and norms on each output to LFM2."""

from ds_models.family import Family
from ds_models.parts import ShortConv

FAMILY = Family(
    "lfm3",
    "Lfm3Model",
    wrappers=("lfm3_vl",),
    final_norm="embedding_norm",
    attention_norm="operator_norm",
    recurrent=ShortConv(),
    qk_norms="each head",
    positions="rotary by layer type",
    windows="by layer type",
    attention_gate="g_proj",
    attention_output_norm="post_operator_norm",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    up=("w1", "w3"),
    activation=None,
    down="w2",
    mlp_output_norm="post_ffn_norm",
)
