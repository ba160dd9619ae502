"""Loading a model's weights, whole or a layer at a time, and checking that they fit it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from ds_accel.weights import Source, WeightFiles, convert
from ds_infer._quantizing import check_weights
from ds_infer._stock import DTYPES


def whole_model(name: str, dtype: torch.dtype | None) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    model, found = loader.from_pretrained(name, dtype=dtype or "auto", output_loading_info=True)
    _check_names(found["missing_keys"], found["unexpected_keys"])
    return model


def unloaded_model(
    name: str, config: Any, dtype: torch.dtype | None
) -> tuple[Any, Callable[[nn.Module], None]]:
    """The model, and a function that reads whatever one of its modules still lacks."""
    if getattr(config, "quantization_config", None):
        raise ValueError("it is already quantized, and --quantize needs float weights")
    files = WeightFiles(name)
    stored = files.tensors()
    floats = (source.like.dtype for source in stored.values() if source.like.dtype in DTYPES)
    loader: Any = transformers.AutoModelForCausalLM
    with no_init_weights():  # memory that is never written is never really taken
        model = loader.from_config(config, dtype=dtype or config.dtype or next(floats, None))
    if settings := files.fetch("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(settings.parent)
    stored = convert(model, stored, model.state_dict().keys())
    _tie(model, stored)
    waiting = _sources(model, stored)
    for param, (_, source) in list(waiting.items()):
        if param.ndim > 1:
            param.data = param.data.new_zeros(()).expand(param.shape)
        else:  # ranks compare these, to see that they have the same model
            param.data = source.read(None).to(param.dtype, copy=True)
            del waiting[param]

    def load(module: nn.Module) -> None:
        for param in module.parameters():
            if param in waiting:
                path, source = waiting.pop(param)
                param.data = source.read(None)
                check_weights([(path, param)])

    return model.eval(), load


def _tie(model: Any, stored: dict[str, Source]) -> None:
    """As `from_pretrained` does: a head that is stored, and differs, is not tied."""
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    names = [name for name, param in model.named_parameters() if any(param is end for end in ends)]
    found = [stored[name] for name in names if name in stored]
    if len(found) < 2 or found[0].equals(found[1]):
        model.tie_weights()


def _sources(model: Any, stored: dict[str, Source]) -> dict[nn.Parameter, tuple[str, Source]]:
    params = dict(model.named_parameters(remove_duplicate=False))
    sources = {param: (name, stored[name]) for name, param in params.items() if name in stored}
    _check_names([n for n, param in params.items() if param not in sources], stored.keys() - params)
    for param, (name, source) in sources.items():
        like = source.like
        if like.shape != param.shape:
            raise ValueError(f"{name} has shape {tuple(like.shape)}, not {tuple(param.shape)}")
        if like.dtype not in DTYPES:
            raise ValueError(f"{name} is {like.dtype}, not float32, bfloat16 or float16")
    return sources


def _check_names(missing: Collection[str], unexpected: Collection[str]) -> None:
    """transformers would fill what is missing with random numbers, and drop what is left over."""
    unused = [name for name in unexpected if name.endswith(".weight")]  # not obsolete buffers
    if missing:
        instead = f", and have {_some(unused)} that the model does not" if unused else ""
        raise ValueError(f"its weights lack {_some(missing)}{instead}")
    if in_layers := [name for name in unused if re.search(r"(^|\.)(layers|h)\.\d", name)]:
        raise ValueError(f"its weights have {_some(in_layers)}, but its config has no such part")
    if unused:
        warnings.warn(f"the model does not use {_some(unused)}", stacklevel=2)


def _some(names: Collection[str]) -> str:
    return min(names) + f" and {len(names) - 1} more" * (len(names) > 1)
