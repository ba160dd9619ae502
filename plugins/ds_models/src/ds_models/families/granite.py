"""Granite, which multiplies its embedding, its layers' outputs and its logits."""

from ds_models.family import Family

FAMILY = Family(
    "granite",
    "GraniteModel",
    embedding_multiplier="embedding_multiplier",
    residual_multiplier="residual_multiplier",
    logit_scale=lambda config: 1 / config.logits_scaling,
)
