"""The first Gemma. Its norms scale by one plus their weight, and the rest is Llama's."""

from ds_models import Family

GEMMA = Family("gemma", "GemmaModel", norm_offset=1.0, norm_keeps_dtype=True)
