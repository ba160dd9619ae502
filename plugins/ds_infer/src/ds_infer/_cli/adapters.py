"""A peft adapter, which the command merges into the model that it names."""

from __future__ import annotations

import re
import warnings
from importlib.util import find_spec
from typing import Any

from transformers.utils.hub import has_file

from ds_accel.weights import INDEX, WEIGHTS

_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens|wte|word_embeddings)(\.base_layer)?\.weight$")


class Adapter:
    """`vocab_size` is None unless it brings its own embedding, as it does with added tokens."""

    def __init__(self, name: str) -> None:
        if not find_spec("peft"):
            raise ValueError("it is an adapter, and merging it needs peft: pip install peft")
        import peft

        self._name, config = name, peft.PeftConfig.from_pretrained(name)
        self.base_name = str(config.base_model_name_or_path or name)
        if self.base_name == name:
            raise ValueError("its adapter_config.json names no other model as its base")
        if config.is_prompt_learning:
            raise ValueError("it is an adapter that learns a prompt, which cannot be merged")
        if has_file(name, WEIGHTS) or has_file(name, INDEX):
            raise ValueError("it holds both a whole model and an adapter; keep only one of them")
        weights = peft.load_peft_weights(name, device="cpu")
        sizes = (len(tensor) for key, tensor in weights.items() if _WHOLE_EMBEDDING.search(key))
        self.vocab_size = next(sizes, None)

    def merged_into(self, model: Any) -> Any:
        import peft

        if self.vocab_size not in (None, model.config.vocab_size):
            model.resize_token_embeddings(self.vocab_size)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # peft would leave zeros
            return peft.PeftModel.from_pretrained(model, self._name).merge_and_unload()
