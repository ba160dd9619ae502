"""Which tensors and which small files an export holds, for transformers, peft or neither."""

from __future__ import annotations

import copy
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_accel.weights import BASE_FORMAT, WEIGHTS
from ds_train import _hooks, _internals, _names, _pretrained

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CONFIG = "config.json"
# These leave the base's weights alone, or change them in the same way again as the adapter loads.
_REPEATABLE = (True, False, "gaussian", "eva", "orthogonal", "nora", "pissa", "olora")


@dataclasses.dataclass(frozen=True)
class Layout:
    weights_file: str
    keys: dict[str, str]  # for each exported name, the key in the model's state dict
    texts: dict[str, str]  # by file name


def describe(module: nn.Module) -> Layout:
    """It needs no weights and no other rank."""
    state = {_names.plain(key): value for key, value in module.state_dict(keep_vars=True).items()}
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise DsAccelError(f"{key} is not a tensor, so safetensors cannot hold it")
    if _pretrained.is_peft(module) or _internals.has_loaded_adapter(module):
        return _of_adapter(module, state)
    if _pretrained.is_transformers(module):
        return _of_transformers(module, state)
    return Layout(WEIGHTS, {key: key for key in state}, {})


def for_later(module: nn.Module) -> dict[str, Any]:
    """For a checkpoint, which must be saved even if its model cannot be exported."""
    try:
        return dataclasses.asdict(describe(module))
    except Exception as error:
        return {"refusal": str(error)}


def is_quantized(model: nn.Module) -> bool:
    return any(hasattr(module, "layouts") for module in model.modules())


def _of_transformers(model: Any, state: dict[str, Tensor]) -> Layout:
    if adapted := [key for key in state if _pretrained.name_in_base(key) != key]:
        raise DsAccelError(f"{adapted[0]} is under an adapter; export the peft model around it")
    if is_quantized(model):
        from ds_models.formats import stored

        tensors, texts = stored.contents(model)
        return Layout(WEIGHTS, {key: key for key in tensors}, texts)
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [_class_of(model).__name__]
    ties = model.all_tied_weights_keys
    keys = [key for key, value in state.items() if state.get(ties.get(key)) is not value]
    _set_tying(model, config, state, keys)
    _require_described(model, config, state)
    texts = {CONFIG: config.to_json_string()}
    if model.can_generate():
        texts["generation_config.json"] = model.generation_config.to_json_string()
    return Layout(WEIGHTS, {key: key for key in keys}, texts)


def _require_described(model: Any, config: Any, state: dict[str, Tensor]) -> None:
    """A loader builds what the configuration says, and leaves what does not fit it random."""
    is_stock = _class_of(model).__module__.startswith("transformers.")
    if not is_stock or getattr(model, "hf_quantizer", None):
        return
    if (described := _pretrained.on_meta(copy.deepcopy(config))) is None:
        return
    expected, modules = described.state_dict(), dict(described.named_modules())
    # A module of the user's own, such as a value head, changes nothing for a loader.
    inside = {key for key in state if "." in key and key.rpartition(".")[0] in modules}
    for key in sorted(inside | expected.keys()):
        shapes = [tuple(each[key].shape) if key in each else "absent" for each in (state, expected)]
        if shapes[0] != shapes[1]:
            raise DsAccelError(
                f"{key} is {shapes[0]} in the model, but {shapes[1]} by its config, so the export "
                "would open as another model; update the config, or undo the change"
            )


def _set_tying(model: Any, config: Any, state: dict[str, Tensor], kept: list[str]) -> None:
    """A loader follows the flag, which merging an adapter or replacing the head does not update."""
    if (head := model.get_output_embeddings()) is None:
        return
    weight, embedding = (getattr(m, "weight", None) for m in (head, model.get_input_embeddings()))
    names = [key for key, value in state.items() if value is weight]
    for each in {id(c): c for c in (config, config.get_text_config())}.values():
        if weight is not embedding and getattr(each, "tie_word_embeddings", False):
            each.tie_word_embeddings = False
    if not getattr(config, "tie_word_embeddings", True):
        kept += [name for name in names if name not in kept]


def _of_adapter(model: Any, state: dict[str, Tensor]) -> Layout:
    from peft import get_peft_model_state_dict

    is_wrapped = _pretrained.is_peft(model)
    active = model.active_adapters if is_wrapped else model.active_adapters()
    config, base = copy.deepcopy(model.peft_config[active[0]]), _pretrained.base_of(model)
    if len(active) > 1 or config.is_prompt_learning:
        raise DsAccelError("export takes one active adapter, of a kind that is not a prompt")
    how = getattr(config, "init_lora_weights", True)
    if how not in _REPEATABLE:
        raise DsAccelError(
            f"init_lora_weights={how!r} has changed the base's weights in a way that loading "
            "cannot repeat; export model.merge_and_unload() instead"
        )
    was_trained = {state.get(_names.plain(name)) for name in _hooks.trained.get(model, ())}
    trained = {value for value in state.values() if value.requires_grad or value in was_trained}
    # peft chooses and renames among stand-ins, and each is then traced back to its key.
    stand_ins = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
    origins = {stand_in: key for key, stand_in in stand_ins.items()}
    chosen = get_peft_model_state_dict(
        model, stand_ins, active[0], save_embedding_layers=_has_new_embeddings(base, trained)
    )
    if computed := [name for name, tensor in chosen.items() if tensor not in origins]:
        raise DsAccelError(f"peft computes {computed[0]} as it saves; use its save_pretrained()")
    prefix = "" if is_wrapped else "base_model.model."
    keys = {prefix + name: origins[tensor] for name, tensor in chosen.items()}
    exported = {state[key] for key in keys.values()}
    for key, value in state.items():
        if value in trained and value not in exported:
            raise DsAccelError(
                f"{key} is trained, but an adapter's file would lack it; "
                "list its module in the adapter's modules_to_save"
            )
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    )
    kind = _class_of(base)
    mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)
        texts = {ADAPTER_CONFIG: Path(folder, ADAPTER_CONFIG).read_text()}
    if formats := {module.format for module in base.modules() if hasattr(module, "layouts")}:
        texts[BASE_FORMAT] = json.dumps({"base_format": min(formats)})  # the head is always int8
    return Layout(ADAPTER_WEIGHTS, keys, texts)


def _has_new_embeddings(base: Any, trained: set[Tensor]) -> bool:
    """Trained or resized. peft would ask the hub, which a save must not wait for."""
    if not _pretrained.is_transformers(base):
        return False
    from transformers.utils.hub import cached_file

    for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
        layer = getattr(layer, "base_layer", layer)
        weight = None if layer is None else _internals.own_parameters(layer).get("weight")
        if weight in trained:
            return True
    try:
        path = cached_file(base.name_or_path, CONFIG, local_files_only=True)
        original = json.loads(Path(path or "").read_bytes()).get("vocab_size")
    except (OSError, ValueError):
        return False
    return original not in (None, getattr(base.config, "vocab_size", original))


def _class_of(model: nn.Module) -> type:
    """FSDP gives a module a subclass of its own."""
    return next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
