"""Exporting a model or a checkpoint as safetensors, one tensor at a time."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ds_accel import DsAccelError
from ds_accel.weights import WEIGHTS, write_order
from ds_train import _hooks, _names, _pretrained
from ds_train._checkpoint import saving
from ds_train._checkpoint.data import Stored, empty
from ds_train._export.folder import Draft, drafting
from ds_train._export.layout import CONFIG, Layout, describe, is_quantized
from ds_train._export.names import as_stored
from ds_train._process_group import local, on_rank_0
from ds_train._zero import sharded


def export(folder: str | os.PathLike[str], model: nn.Module, tokenizer: Any = None) -> None:
    """Write a folder that `from_pretrained` opens. Every rank calls this, and rank 0 writes.

    A peft model gives its adapter, and a model that is not from transformers a plain
    `model.safetensors`. If it fails, every rank raises and the folder is as it was.
    """

    def plan() -> tuple[Layout, dict[str, Tensor]]:
        if not isinstance(model, nn.Module):
            raise DsAccelError(f"export() takes the folder and then the model, not {model!r}")
        module = _names.unwrap(model)
        sharded.settle(module)
        layout = describe(module)
        state = {_names.plain(key): value for key, value in module.state_dict().items()}
        for key in layout.keys.values():
            if state[key].is_meta:
                raise DsAccelError(f"{key} is on the meta device, so it has no values to export")
        return layout, {name: state[key] for name, key in layout.keys.items()}

    def gather(name: str) -> Tensor:
        tensor = tensors[name]
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    layout, tensors = local(plan)
    _hooks.synchronize_weights(model)
    _write(Path(folder), layout, _names.unwrap(model), tensors, gather, tokenizer)


def export_stored(stored: Stored, folder: Path, like: nn.Module | None, tokenizer: Any) -> Layout:
    """`like` says what model this is, where the checkpoint does not."""
    if like is not None:
        state = {f"model/{key}": value for key, value in like.state_dict().items()}
        saving.check_model_fits(state, stored.entries)
    layout = describe(like) if like is not None else _stored_layout(stored)
    for key in layout.keys.values():
        if key in stored.rest.get(saving.LEFT_OUT, {}):
            raise DsAccelError(
                f"the checkpoint leaves out frozen weights such as {key}; load it into the model, "
                "and call ds_train.export"
            )
        if not hasattr(stored.entries[f"model/{key}"], "size"):
            raise DsAccelError(f"{key} is not a tensor, so safetensors cannot hold it")
    keys = {name: f"model/{key}" for name, key in layout.keys.items()}

    def read(name: str) -> Tensor:
        tensor = empty(stored.entries[keys[name]], "cpu")
        stored.read({keys[name]: tensor}, alone=True)
        return tensor

    shapes = {name: empty(stored.entries[key], "meta") for name, key in keys.items()}
    like = _described_model(layout) if like is None else like
    _write(folder, layout, like, shapes, read, tokenizer)
    return layout


def _stored_layout(stored: Stored) -> Layout:
    described = stored.rest.get("export")
    if described is None:  # from a release that did not describe the model
        keys = [key.removeprefix("model/") for key in stored.entries if key.startswith("model/")]
        return Layout(WEIGHTS, {key: key for key in keys}, {})
    if "refusal" in described:
        raise DsAccelError(described["refusal"])
    return Layout(**described)


def _described_model(layout: Layout) -> Any:
    """Without weights. It is None unless the checkpoint is of a model that transformers has."""
    if CONFIG not in layout.texts:
        return None
    from transformers import CONFIG_MAPPING

    settings = json.loads(layout.texts[CONFIG])
    if settings.get("model_type") not in CONFIG_MAPPING:
        return None
    return _pretrained.on_meta(CONFIG_MAPPING[settings["model_type"]].from_dict(settings))


def _write(
    folder: Path,
    layout: Layout,
    model: Any,
    tensors: Mapping[str, Tensor],
    fetch: Callable[[str], Tensor],
    tokenizer: Any,
) -> None:
    drafts: list[Draft] = []
    if CONFIG in layout.texts and model is not None and not is_quantized(model):
        tensors, fetch = as_stored(model, tensors, fetch)

    def append(whole: Tensor) -> None:
        on_rank_0(lambda: drafts[0].append(whole))

    try:
        with contextlib.ExitStack() as stack, torch.no_grad():
            on_rank_0(lambda: drafts.append(stack.enter_context(drafting(folder, layout, tensors))))
            for name in write_order(tensors):
                append(fetch(name))
            on_rank_0(lambda: drafts[0].commit(tokenizer))
    except DsAccelError as error:
        raise DsAccelError(f"nothing was exported to {folder}: {error}") from error
