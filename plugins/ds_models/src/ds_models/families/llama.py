"""Llama and SmolLM2."""

from ds_models.family import Family

FAMILY = Family("llama", "LlamaModel")
