"""Mixtral."""

from ds_models.family import Family
from ds_models.parts import Experts

FAMILY = Family(
    "mixtral",
    "MixtralModel",
    fixed={"output_router_logits": False},
    windows="every layer",
    experts=Experts(),
)
