"""GPT-2."""

from ds_models.family import Family

FAMILY = Family(
    "gpt2",
    "GPT2Model",
    fixed={"add_cross_attention": False},
    layers="h",
    final_norm="ln_f",
    norm="layer",
    attention_norm="ln_1",
    attention="attn",
    qkv=("c_attn",),
    positions="learned",
    o_proj="c_proj",
    mlp_norm="ln_2",
    gated=False,
    up=("c_fc",),
    activation="act",
    down="c_proj",
)
