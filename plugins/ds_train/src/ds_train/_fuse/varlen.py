"""Keeping packed sequences apart with no mask, which would grow as the square of their tokens.

transformers hands a mask of four dimensions to every attention as it is. So each token's first key
travels in the mask's place, as int32 of the shape [batch, 1, tokens, 1], which torch's own
attention would refuse.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_models.family import Family


def as_mask(is_first: Tensor) -> Tensor:
    """From whether each token starts a sequence."""
    places = torch.arange(is_first.shape[1], device=is_first.device)
    return (places * is_first).cummax(1).values.int()[:, None, :, None]


def first_keys_in(mask: Any, attention: Any, family: Family) -> Tensor | None:
    """Within this layer's window. None for any other mask."""
    if not (isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape[1::2] == (1, 1)):
        return None
    first_keys, config = mask[:, 0, :, 0], attention.config
    slides = family.windows == "every layer" or (
        family.windows == "by layer type"
        and config.layer_types[attention.layer_idx] == "sliding_attention"
    )
    if not (slides and config.sliding_window):
        return first_keys
    places = torch.arange(mask.shape[2], dtype=mask.dtype, device=mask.device)
    return first_keys.maximum(places - config.sliding_window + 1)


def describes(config: Any, family: Family) -> bool:
    """Whether the masks that transformers would make say no more than the first keys do."""
    known = {"full_attention", family.recurrent and family.recurrent.layer_type}
    if family.windows != "never":
        known.add("sliding_attention")
    elif getattr(config, "sliding_window", None):
        return False
    is_causal = getattr(config, "is_causal", True)
    return is_causal and known.issuperset(getattr(config, "layer_types", None) or ())
