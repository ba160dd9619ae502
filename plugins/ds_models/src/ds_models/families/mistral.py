"""Mistral, also as the text model of Mistral Small 3."""

from ds_models.family import Family

FAMILY = Family("mistral", "MistralModel", wrappers=("mistral3",), windows="every layer")
