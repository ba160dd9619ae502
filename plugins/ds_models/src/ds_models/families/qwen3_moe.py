"""Qwen3's mixtures of experts."""

from ds_models.family import Family

FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeModel",
    fixed={"output_router_logits": False},
    qk_norms="each head",
    windows="every layer",
    expert_size=lambda config: config.moe_intermediate_size,
)
