"""How transformers and peft name and start a model's tensors. Neither is imported before use."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_train._zero import meta_init

# What peft puts into the names of the base model's own weights
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def is_transformers(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def is_peft(model: nn.Module) -> bool:
    module = sys.modules.get("peft.peft_model")
    return module is not None and isinstance(model, module.PeftModel)


def on_meta(config: Any) -> Any:
    """The model that a configuration names, without weights, if transformers has it."""
    import transformers

    bare = transformers.MODEL_MAPPING.get(type(config), None)
    kind = getattr(transformers, config.architectures[0], None) if config.architectures else bare
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    with torch.device("meta"):
        return kind(config)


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
        real = meta_init.unset_like(layer.get_parameter(name), torch.device("cpu"))
        setattr(layer.get_submodule(owner), leaf, real)
    layer.reset_lora_parameters(adapter, how)


def refuse_wrong_merges(model: Any, is_sharded: bool) -> None:
    """peft would add a tied head's update to the embedding too, and cannot merge sharded rows."""
    base = base_of(model)
    if base is model or not is_transformers(base):
        return
    ends: list[Any] = [base.get_input_embeddings(), base.get_output_embeddings()]
    is_adapted = all(ends) and any(hasattr(end, "lora_A") for end in ends)
    is_tied = is_adapted and not {*ends[0].parameters()}.isdisjoint(ends[1].parameters())
    if is_tied or (is_sharded and hasattr(ends[0], "token_adapter")):
        vars(model).update(merge_and_unload=_refuse_merging, merge_adapter=_refuse_merging)


def _refuse_merging(*_: Any, **__: Any) -> None:
    raise DsAccelError(
        "peft would not merge this adapter's update of the embedding or the head exactly; "
        "export the adapter, and run ds-accel export --merge on it"
    )


def take_generation_config(model: Any, path: Path) -> None:
    """It lists a chat model's end tokens. One that the user has changed is kept."""
    current = model.generation_config
    if current == type(current).from_model_config(model.config):
        model.generation_config = type(current).from_pretrained(path.parent)
