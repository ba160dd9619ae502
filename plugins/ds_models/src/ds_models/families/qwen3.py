"""Qwen3."""

from ds_models.family import Family

FAMILY = Family("qwen3", "Qwen3Model", qk_norms="each head", windows="by layer type")
