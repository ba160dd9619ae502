"""Mixtral."""

from ds_models.family import Family

FAMILY = Family(
    "mixtral",
    "MixtralModel",
    fixed={"output_router_logits": False},
    windows="every layer",
    expert_size=lambda config: config.intermediate_size,
)
