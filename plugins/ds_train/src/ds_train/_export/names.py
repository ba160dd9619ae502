"""Giving a transformers model's tensors the names and shapes that its base has on disk."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Fetch = Callable[[str], Tensor]

_BLOCK = re.compile(r".*?\.\d+\.")


def as_stored(
    model: Any, tensors: Mapping[str, Tensor], fetch: Fetch
) -> tuple[dict[str, Tensor], Fetch]:
    """As `save_pretrained` has them, but memory holds only the experts of one block at a time.

    `tensors` gives the shapes and dtypes, and so does the first result.
    """
    from transformers.core_model_loading import revert_weight_conversion

    revert = functools.partial(revert_weight_conversion, model)
    shapes = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
    stored, origins = revert(dict(shapes)), {shape: key for key, shape in shapes.items()}
    renamed = {name: origins[shape] for name, shape in stored.items() if shape in origins}
    blocks: dict[str, list[str]] = defaultdict(list)
    for key in sorted(shapes.keys() - renamed.values()):
        blocks[found[0] if (found := _BLOCK.match(key)) else ""].append(key)
    homes = {name: b for b, keys in blocks.items() for name in revert({k: shapes[k] for k in keys})}

    @functools.lru_cache(1)
    def converted(block: str) -> Any:
        return revert({key: fetch(key) for key in blocks[block]})

    return (
        stored,
        lambda name: fetch(renamed[name]) if name in renamed else converted(homes[name])[name],
    )
