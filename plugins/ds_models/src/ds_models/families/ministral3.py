"""Ministral 3, whose queries grow once a sequence passes the length that it first learned."""

from typing import Any

from ds_models.family import Family


def _query_scale(config: Any, position_ids: Any) -> Any:
    rope = config.rope_parameters
    lengths = (position_ids / rope["original_max_position_embeddings"]).floor()
    return 1 + rope["llama_4_scaling_beta"] * lengths.log1p()


FAMILY = Family(
    "ministral3",
    "Ministral3Model",
    wrappers=("mistral3",),
    query_scale=_query_scale,
    windows="every layer",
)
