"""LFM2, most of whose layers are a gated short convolution."""

from ds_models.family import Family
from ds_models.parts import ShortConv

FAMILY = Family(
    "lfm2",
    "Lfm2Model",
    wrappers=("lfm2_vl",),
    miniature=lambda config: {"block_auto_adjust_ff_dim": False},
    final_norm="embedding_norm",
    attention_norm="operator_norm",
    recurrent=ShortConv(),
    qk_norms="each head",
    qk_norm_names=("q_layernorm", "k_layernorm"),
    o_proj="out_proj",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    up=("w1", "w3"),
    activation=None,
    down="w2",
)
