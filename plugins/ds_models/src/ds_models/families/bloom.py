"""BLOOM."""

from ds_models.family import Family

FAMILY = Family(
    "bloom",
    "BloomModel",
    layers="h",
    embedding_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    norm="layer",
    attention="self_attention",
    qkv=("query_key_value",),
    interleaved=True,
    positions="alibi",
    scale="inv_norm_factor",
    o_proj="dense",
    gated=False,
    up=("dense_h_to_4h",),
    activation="gelu_impl",
    down="dense_4h_to_h",
)
