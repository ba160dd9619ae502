"""A step of any other model: each sequence by itself, on transformers' own code and caches."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch

from ds_infer._engine.sampling import Row
from ds_infer._engine.scheduler import Chunk
from ds_infer._engine.sequence import Sequence


def token_bytes(model: Any) -> int:
    """An estimate, as if every layer kept a key and a value of the model's width."""
    config = model.config.get_text_config()
    layers, size = getattr(config, "num_hidden_layers", 32), getattr(config, "hidden_size", 4096)
    return int(2 * layers * size * model.dtype.itemsize)


class UnfusedRunner:
    """A prompt comes whole, and after it one token at a time, as in `generate()`."""

    guessed_rows = 0

    def __init__(self, model: Any) -> None:
        self._model = model
        takes = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._caches: dict[Sequence, Any] = {}

    def horizon(self, prompt_length: int, length: int) -> int:
        return 0

    def is_current(self) -> bool:
        return True

    @torch.no_grad()
    def run(self, chunks: list[Chunk]) -> Row:
        earlier, self._caches, rows = self._caches, {}, []
        for sequence, tokens, _ in chunks:
            cache = earlier.pop(sequence, None) if sequence.computed else None
            # A model that returns no cache reads everything again.
            ids = torch.tensor([sequence.tokens if cache is None else tokens])
            given = self._options if cache is None else {**self._options, "cache": cache}
            output = self._model(
                input_ids=ids.to(self._model.device), use_cache=True, return_dict=True, **given
            )
            self._caches[sequence] = output.get("cache")
            rows.append(output.logits[0, -1].float().cpu().numpy())
        return np.stack(rows)
