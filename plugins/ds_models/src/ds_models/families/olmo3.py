"""OLMo 3, which is OLMo 2 with a window in most layers."""

from dataclasses import replace

from ds_models.families import olmo2

FAMILY = replace(
    olmo2.FAMILY,
    model_type="olmo3",
    base="Olmo3Model",
    positions="rotary by layer type",
    windows="by layer type",
)
