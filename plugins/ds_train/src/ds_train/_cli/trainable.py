"""Choosing what `finetune` trains: the text model, or a LoRA adapter on its layers."""

from __future__ import annotations

import argparse
import re
import warnings
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from ds_accel import DsAccelError


def text_modules(model: Any) -> set[nn.Module]:
    """All but a vision or audio tower, and what joins it to the text model."""
    parts = (model.get_decoder(), model.get_output_embeddings())
    if not model.config.sub_configs or model.config.get_text_config() is model.config:
        parts = (model, None)
    return {module for part in parts if part is not None for module in part.modules()}


def shapes_in(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Of its own parameters, as they are in floats."""
    own = module.named_parameters(recurse=False)
    floats = {name: tuple(param.shape) for name, param in own if param.is_floating_point()}
    return floats | {name: each.shape for name, each in getattr(module, "layouts", {}).items()}


def freeze_towers(model: Any) -> None:
    trained = {param for module in text_modules(model) for param in module.parameters(False)}
    for param in model.parameters():
        param.requires_grad &= param in trained


def with_lora(model: Any, options: argparse.Namespace, on_linear_layers: bool = False) -> Any:
    """`on_linear_layers` leaves the choice to peft, which takes a tower's too but few experts."""
    from peft import LoraConfig, get_peft_model

    targets = {} if on_linear_layers else _targets(model, options.lora_targets)
    if options.lora_dropout and targets.get("target_parameters"):
        raise DsAccelError(
            "peft has no --lora-dropout for experts; leave it out, or give --lora-targets "
            "without the experts"
        )
    # Given a task, peft would open the adapter on the text model alone, where its names miss.
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    opens_as_causal = causal is type(model) or not model.config.sub_configs
    config = LoraConfig(
        r=options.lora,
        lora_alpha=options.lora_alpha or 2 * options.lora,
        lora_dropout=options.lora_dropout or 0.0,
        task_type="CAUSAL_LM" if opens_as_causal else None,
        **{"target_modules": "all-linear", **targets},
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it, for GPT-2's layers
        return get_peft_model(model, config)


def _targets(model: Any, wanted: list[str] | None) -> dict[str, Any]:
    inside = text_modules(model) - {model.get_output_embeddings()}
    linear: set[str] = set()
    experts: set[str] = set()
    towers: set[str] = set()
    for path, module in model.named_modules():
        if module not in inside:
            is_tower = inside.isdisjoint(module.modules()) and any(module.children())
            if is_tower and not path.startswith(tuple(f"{tower}." for tower in towers)):
                towers.add(path)
        elif isinstance(module, nn.Linear | Conv1D):
            linear.add(path.rpartition(".")[2])
        elif "expert" in path or "expert" in type(module).__name__.lower():
            experts |= {name for name, shape in shapes_in(module).items() if len(shape) == 3}
    known = linear | experts | ({"experts"} if experts else set())
    for name in sorted(set(wanted or ()) - known):
        raise DsAccelError(
            f"--lora-targets has {name!r}; this model has {', '.join(sorted(known))}"
        )
    targets: dict[str, Any] = {}
    if not wanted and any(type(module).__name__.endswith("Mixer") for module in inside):
        # Mamba's kernels read this weight themselves, so peft refuses an adapter on it.
        targets["target_modules"] = sorted(linear - {"out_proj"})
    if wanted:
        targets["target_modules"] = sorted(linear.intersection(wanted))
        experts = experts if "experts" in wanted else experts.intersection(wanted)
    if experts:
        targets["target_parameters"] = sorted(experts)
    if towers:
        targets["exclude_modules"] = f"({'|'.join(map(re.escape, sorted(towers)))})\\..*"
    return targets
