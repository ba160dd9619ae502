"""SmolLM3, in which some layers have no rotary positions."""

from ds_models.family import Family

FAMILY = Family("smollm3", "SmolLM3Model", rotates="use_rope", windows="by layer type")
