"""Qwen2 and Qwen2.5."""

from ds_models.family import Family

FAMILY = Family("qwen2", "Qwen2Model", windows="by layer type")
