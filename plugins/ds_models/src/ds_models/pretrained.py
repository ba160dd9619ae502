"""What a name stands for: a causal language model, or an adapter for one."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
import transformers

from ds_accel import DsAccelError
from ds_accel.weights import WeightFiles, convert
from ds_models import _internals, families, hub
from ds_models.formats import METHOD, stored

if TYPE_CHECKING:
    from ds_models.adapters import Adapter


class Pretrained:
    """Making one reads only small files, so that mistakes show before a long download."""

    def __init__(self, name: str | os.PathLike[str], base: str | None = None) -> None:
        """`base` replaces the one that an adapter names."""
        self.name = self.base = hub.resolve(os.fspath(name))
        self.adapter: Adapter | None = None
        self.revision: str | None = None  # of the base
        if hub.has_file(self.name, "adapter_config.json"):
            self._open_adapter(base)
        elif base:
            raise DsAccelError(f"{name} is not an adapter, so it takes no base")
        self.config = _causal_config(self.base, self.revision)
        self.quantization = _quantization_of(self.config, self.base)  # if it was saved quantized
        self.family = families.of_config(self.config)
        self._has_own_tokenizer = bool(self.adapter) and hub.has_file(
            self.name, "tokenizer_config.json"
        )
        with hub.using(self.name):
            settings: Any = transformers.GenerationConfig
            self.generation_config = settings.from_model_config(self.config)
            for place, revision in {self.base: self.revision, self.name: None}.items():
                with contextlib.suppress(OSError):
                    self.generation_config = settings.from_pretrained(place, revision=revision)
        self.stop_ids = stop_ids_of(self.generation_config)
        text = self.config.get_text_config()
        self.limit: int | None = getattr(text, "max_position_embeddings", None)

    @functools.cached_property
    def tokenizer(self) -> Any:
        source = (self.name, None) if self._has_own_tokenizer else (self.base, self.revision)
        tokenizer = hub.load_tokenizer(*source)
        if self.config.sub_configs and not tokenizer.chat_template:
            with hub.using(self.base):  # older vision models keep the template with their processor
                settings, _ = transformers.ProcessorMixin.get_processor_dict(self.base)
            tokenizer.chat_template = settings.get("chat_template")
        return tokenizer

    @property
    def words(self) -> int:
        """How many tokens have an embedding. An adapter may add some."""
        own = len(self.tokenizer) if self._has_own_tokenizer else 0
        return max(int(self.config.get_text_config().vocab_size), own)

    @property
    def base_format(self) -> str | None:
        """That in which the base is saved, or else that on which an adapter says it was trained."""
        if self.quantization:
            return str(self.quantization["format"])
        with hub.using(self.name):
            return self.adapter.base_format if self.adapter else None

    def require_floats(self, purpose: str) -> None:
        if self.quantization:
            how = (
                "give the original weights as --base" if self.adapter else "name the original model"
            )
            raise DsAccelError(f"{self.base} is quantized, so it cannot be {purpose}; {how}")

    def require_quantizable(self, format: str) -> None:
        if format != self.base_format:
            self.require_floats(f"loaded as {format}")
        if not self.family:
            with hub.using(self.name):
                kind = self.config.model_type
                raise ValueError(
                    f"its type is {kind}, and only {families.names()} can be quantized"
                )

    @property
    def notes(self) -> list[str]:
        """What a command tells its user."""
        return families.notes_on(self.config)

    @functools.cached_property
    def files(self) -> WeightFiles:
        with hub.using(self.base):
            return WeightFiles(self.base, self.revision)

    def stored_dtype(self) -> torch.dtype:
        """That of most of the base's weights, leaving fp8 aside. A config may name another."""
        if self.quantization:
            return self.config.dtype or torch.float32
        sizes: Counter[torch.dtype] = Counter()
        with hub.using(self.base):
            for like in (source.like for source in self.files.tensors().values()):
                if like.is_floating_point() and like.ndim > 1 and like.element_size() > 1:
                    sizes[like.dtype] += like.numel()
        return sizes.most_common(1)[0][0] if sizes else torch.float32

    def unloaded(self, dtype: torch.dtype, keeps_towers: bool = True) -> Any:
        """The base, on torch's default device, with parameters that hold nothing yet."""
        from transformers.initialization import no_init_weights

        kind: Any = transformers.AutoModelForCausalLM
        is_wrapper = type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_text = any(name.endswith("ForCausalLM") for name in self.config.architectures or ())
        if is_wrapper and keeps_towers and not is_text:
            kind = transformers.AutoModelForImageTextToText
        with hub.using(self.base):
            with no_init_weights():  # memory that is never written is never really taken
                config = copy.deepcopy(self.config)
                model = kind.from_config(config, dtype=dtype, trust_remote_code=False)
            _internals.recompute_buffers(model)
            self._tie(model)
        model.generation_config = copy.deepcopy(self.generation_config)
        return model

    def _tie(self, model: Any) -> None:
        """As in `from_pretrained`, a head that is stored, and differs, is not tied."""
        found = convert(model, self.files.tensors(), model.state_dict().keys())
        ties = model.all_tied_weights_keys.items()
        pairs = ((found[a], found[b]) for a, b in ties if a in found and b in found)
        if not all(first.equals(second) for first, second in pairs):
            model.all_tied_weights_keys = {}
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        model.tie_weights()

    def _open_adapter(self, base: str | None) -> None:
        from ds_models.adapters import Adapter  # peft is slow to import

        with hub.using(self.name):
            self.adapter = Adapter(self.name)
            config = self.adapter.config
            recorded = base or config.base_model_name_or_path
            try:
                self.base = config.base_model_name_or_path = hub.resolve(recorded or self.name)
            except DsAccelError:
                raise ValueError(
                    f"it is an adapter for {recorded}, and there is no such folder; give --base"
                ) from None
            if self.base == self.name:
                raise ValueError("it is an adapter that names no other model; give --base")
            if hub.has_file(self.base, "adapter_config.json"):
                raise ValueError(
                    f"it was trained on top of the adapter {self.base}; merge that with "
                    "ds-accel export --merge, and give the result as --base"
                )
            self.revision = config.revision = None if base else config.revision


def stop_ids_of(generation_config: Any) -> list[int]:
    ends = generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _causal_config(name: str, revision: str | None) -> Any:
    config = hub.load_config(name, revision)
    with hub.using(name):
        looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_known = type(config) in causal or (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and type(config.get_text_config()) in causal
        )
        if looks_ahead or config.is_encoder_decoder or not is_known:
            raise ValueError(f"it is a {config.model_type} model, not a causal language model")
        for kind in config.architectures or ():
            if kind.endswith(("Classification", "QuestionAnswering")):
                raise ValueError(f"it is a {kind}, which does not generate text")
    return config


def _quantization_of(config: Any, name: str) -> stored.Settings | None:
    """It is taken out of the config. fp8 weights are scaled as they load."""
    settings = vars(config).pop("quantization_config", None)
    with hub.using(name):
        if not settings or settings.get("quant_method") == "fp8":
            return None
        if settings.get("quant_method") != METHOD:
            raise ValueError("its weights are quantized; name the original model")
        stored.check_settings(settings)
    return dict(settings)
