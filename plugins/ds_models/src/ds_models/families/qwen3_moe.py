"""Qwen3's mixtures of experts."""

from ds_models.family import Family
from ds_models.parts import Experts

FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeModel",
    fixed={"output_router_logits": False},
    qk_norms="each head",
    windows="every layer",
    experts=Experts(),
)
