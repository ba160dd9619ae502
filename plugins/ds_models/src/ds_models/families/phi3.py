"""Phi-3 and Phi-4, which stack their projections."""

from ds_models.family import Family

FAMILY = Family(
    "phi3",
    "Phi3Model",
    qkv=("qkv_proj",),
    windows="every layer",
    up=("gate_up_proj",),
    activation="activation_fn",
)
