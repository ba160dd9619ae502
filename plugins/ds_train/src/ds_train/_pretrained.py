"""How transformers and peft name and start a model's tensors. Neither is imported before use."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_train import _internals, _meta
from ds_train._safetensors import Source

# What peft puts into the names of the base model's own weights
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def is_transformers(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def is_peft(model: nn.Module) -> bool:
    module = sys.modules.get("peft.peft_model")
    return module is not None and isinstance(model, module.PeftModel)


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def name_in_base(name: str) -> str:
    return _PEFT_PARTS.sub("", name)


def fresh_adapters(model: Any) -> dict[Tensor, Callable[[], None]]:
    """LoRA's meta parameters, if they do not depend on the weights, and how to draw them."""
    found: dict[Tensor, Callable[[], None]] = {}
    for adapter, config in getattr(model, "peft_config", {}).items():
        how = getattr(config, "init_lora_weights", None)
        if config.peft_type != "LORA" or how not in (True, "gaussian") or config.use_dora:
            continue
        for layer in model.modules():
            if hasattr(layer, "reset_lora_parameters"):
                names = [
                    name
                    for name, param in layer.named_parameters()
                    if param.is_meta and name.startswith("lora_") and adapter in name.split(".")
                ]
                draw = functools.partial(_draw_adapter, layer, names, adapter, how)
                found.update(dict.fromkeys(map(layer.get_parameter, names), draw))
    return found


def _draw_adapter(layer: Any, names: list[str], adapter: str, how: bool | str) -> None:
    for name in names:
        owner, _, leaf = name.rpartition(".")
        real = _meta.unset_like(layer.get_parameter(name), torch.device("cpu"))
        setattr(layer.get_submodule(owner), leaf, real)
    layer.reset_lora_parameters(adapter, how)


def convert(model: Any, stored: Mapping[str, Source], keys: Collection[str]) -> dict[str, Source]:
    """Stored tensors as `from_pretrained` would take them: renamed, and some joined or split."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    known, prefix = dict.fromkeys(keys, True), model.base_model_prefix
    result: dict[str, Source] = {}
    joined: dict[str, list[tuple[str, str, Source]]] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, known)
        if target not in known:
            target, pattern = loading.rename_source_key(name, [], [], prefix, known)
        if pattern is not None:
            joined.setdefault(target, []).append((name, pattern, stored[name]))
        elif target in result:
            raise ValueError(f"two of the weights stand for {target}")
        else:
            result[target] = stored[name]
    for target, parts in joined.items():
        result.update(_converted(model, by_pattern[parts[0][1]], target, parts))
    return result


def _converted(
    model: Any, converter: Any, target: str, parts: list[tuple[str, str, Source]]
) -> dict[str, Source]:
    def run(load: Callable[[Source], Tensor]) -> dict[str, Tensor]:
        fresh = copy.deepcopy(converter)
        for name, pattern, source in parts:
            fresh.add_tensor(target, name, pattern, functools.partial(load, source))
        made = fresh.convert(target, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def read(name: str, rows: slice | None) -> Tensor:
        whole = run(lambda source: source.read(None))[name]
        return whole if rows is None else whole[rows]

    try:
        shapes = run(lambda source: source.like)
    except RuntimeError as error:
        raise ValueError(f"the weights that make up {target} do not fit: {error}") from None
    return {name: Source(t, functools.partial(read, name), False) for name, t in shapes.items()}


def is_obsolete(model: Any, name: str) -> bool:
    """Whether `from_pretrained` drops this stored tensor, as it does buffers now computed."""
    patterns = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    patterns += _internals.ignored_keys(model)
    return any(re.search(pattern, name) for pattern in patterns)


def take_generation_config(model: Any, path: Path) -> None:
    """It lists a chat model's end tokens. One that the user has changed is kept."""
    current = model.generation_config
    if current == type(current).from_model_config(model.config):
        model.generation_config = type(current).from_pretrained(path.parent)
