"""A saved peft adapter, and merging it into a model whose layers are read one at a time."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import re
import warnings
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from ds_accel.weights import BASE_FORMAT, INDEX, WEIGHTS, dithered
from ds_models import hub
from ds_models.formats import FORMATS
from ds_models.formats.lora import factors_of, keep_factors

_PREFIX = "base_model.model."
_INSIDE_EMBEDDINGS = ("", ".base_layer", ".token_adapter.base_layer")
# peft stores these twice: a tied head's trainable tokens, and resized `modules_to_save`.
_COPY = re.compile(r"\.(token_adapter|modules_to_save|original_module)\.")


class Adapter:
    def __init__(self, name: str) -> None:
        self._name = name
        self.config: Any = peft.PeftConfig.from_pretrained(name)
        if self.config.is_prompt_learning:
            raise ValueError("it is an adapter that learns a prompt, which is not supported")
        if getattr(self.config, "layer_replication", None):
            raise ValueError("it is an adapter that repeats layers, which is not supported")
        if hub.has_file(name, WEIGHTS) or hub.has_file(name, INDEX):
            raise ValueError("it holds both a whole model and an adapter; keep only one of them")

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        return dict(peft.load_peft_weights(self._name, device="cpu"))

    @functools.cached_property
    def base_format(self) -> str | None:
        if not hub.has_file(self._name, BASE_FORMAT):
            return None
        record: Any = None
        with contextlib.suppress(ValueError):
            record = json.loads(Path(cached_file(self._name, BASE_FORMAT) or "").read_bytes())
        if record not in [{"base_format": format} for format in FORMATS]:
            raise ValueError(f"its {BASE_FORMAT} is damaged, or from a newer release")
        return str(record["base_format"])

    @property
    def is_for_text_alone(self) -> bool:
        """Whether it was trained on a vision model's text model, without the rest."""
        return any(name.startswith(f"{_PREFIX}model.layers.") for name in self.weights)

    @property
    def reads_base(self) -> bool:
        """Whether peft needs the base's matrices to set it up, as it does for PiSSA."""
        how = getattr(self.config, "init_lora_weights", None)
        return self.config.peft_type != "LORA" or how not in (True, False, "gaussian")

    def wrap(self, model: Any, is_trainable: bool) -> Any:
        embedding = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embedding)
        names = (f"{_PREFIX}{path}{part}.weight" for part in _INSIDE_EMBEDDINGS)
        whole = next((self.weights[name] for name in names if name in self.weights), None)
        rows = len(embedding.weight) if whole is None else len(whole)
        trained = getattr(self.config, "trainable_token_indices", None) or ()
        tokens = {*chain(*trained.values())} if isinstance(trained, dict) else {*trained}
        while rows in tokens:  # an added token, whose whole row the adapter has
            rows += 1
        if rows != len(embedding.weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # peft would leave zeros
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merger` sees to that
            config = copy.deepcopy(self.config)
            model = peft.PeftModel.from_pretrained(
                model, self._name, "default", is_trainable, config, torch_device="cpu"
            )
            found: Any = peft.set_peft_model_state_dict(model, dict(self.weights))
        for name in sorted(name for name in found.unexpected_keys if not _COPY.search(name)):
            raise ValueError(f"the adapter has {name}, which its configuration has no part for")
        return model


def merger(wrapped: Any) -> Callable[[nn.Module, list[nn.Module]], None]:
    """Takes the adapter off the model. The result merges it into a part that has its weights.

    Unlike peft's `merge_and_unload`, it is exact with a tied head, and dithers in bf16.
    The modules that come with the part keep plain factors in place of that.
    """
    ends = wrapped.get_input_embeddings(), wrapped.get_output_embeddings()
    is_lora = wrapped.active_peft_config.peft_type == "LORA"
    if any(isinstance(end, lora.LoraLayer if is_lora else BaseTunerLayer) for end in ends):
        embedding, head = (getattr(end, "base_layer", end) for end in ends)
        if head.weight is embedding.weight:  # each would get the other's update too
            head.weight = nn.Parameter(head.weight.detach().clone())
    for module in list(wrapped.modules()):
        if isinstance(module, ModulesToSaveWrapper):  # whose original is what `unload` keeps
            module.original_module = module.modules_to_save["default"]
    waiting = [layer for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer)]
    # Other kinds have their whole base already, and may merge by replacing a module.
    model, waiting = (wrapped.unload(), waiting) if is_lora else (wrapped.merge_and_unload(), [])
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if not {*head.parameters()} & {*embedding.parameters()}:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False

    @torch.no_grad()
    def merge(part: nn.Module, kept: list[nn.Module]) -> None:
        inside = set(part.modules())
        for layer in [layer for layer in waiting if layer.get_base_layer() in inside]:
            waiting.remove(layer)
            if layer.get_base_layer() in kept and (factors := factors_of(layer, "default")):
                name = getattr(layer, "parameter_name", "weight")
                keep_factors(layer.get_base_layer(), name, factors)
                continue
            params = layer.get_base_layer().parameters()
            dithers = isinstance(layer, lora.Linear | lora.ParamWrapper)
            narrow = [param for param in params if dithers and param.dtype == torch.bfloat16]
            for param in narrow:
                param.data = param.data.float()
            layer.merge(safe_merge=True)
            for param in narrow:
                param.data = dithered(param.data).bfloat16()

    return merge
