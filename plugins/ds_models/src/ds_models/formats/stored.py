"""A quantized model as a folder. docs/quantization.md describes its format."""

from __future__ import annotations

import copy
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_accel.methods import Method
from ds_accel.weights import WEIGHTS, WeightFiles, bytes_of, header, write_order
from ds_models.formats import FORMATS, METHOD, quantizing
from ds_models.formats.modules import QuantizedModule, refuse_saving

VERSION = 1
Settings = Mapping[str, Any]  # the `quantization_config`


def check_settings(settings: Settings) -> None:
    if type(version := settings.get("version")) is int and version > VERSION:
        raise ValueError(
            f"its quantization_config has version {version}, and this release reads up to "
            f"{VERSION}; upgrade ds-accel"
        )
    modules = settings.get("modules")
    formats = [settings.get("format"), *(modules.values() if isinstance(modules, dict) else [None])]
    if (
        version != VERSION
        or "checksum" not in settings
        or any(f not in [*FORMATS] for f in formats)
    ):
        raise ValueError("the quantization_config in its config.json is damaged")


def check_files(files: WeightFiles, settings: Settings) -> None:
    tensors = {name: source.read(None) for name, source in files.tensors(mapped=True).items()}
    if _checksum(tensors) != settings["checksum"]:
        raise ValueError(f"{files.paths[0]} is damaged, or is not the file that config.json names")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """Sums run at the speed of memory, where a hash of every byte would take seconds."""
    lines = []
    for name in sorted(tensors):
        data = bytes_of(tensors[name])
        words = np.frombuffer(data, "<u8", len(data) // 8)
        total = int(words.sum()) + int.from_bytes(data[words.nbytes :], "little")
        lines.append(f"{name} {total % 2**64}\n")
    return f"{zlib.crc32(''.join(lines).encode()):08x}"


class Placeholders:
    """Gives a model that has no weights yet the tensors of the file, under the same names."""

    def __init__(self, model: Any, settings: Settings, dtype: torch.dtype) -> None:
        base, family = quantizing.decoder_of(model)
        self._model, self._dtype = model, dtype
        self._layouts = quantizing.layouts_of_ends(model)
        self._formats = dict.fromkeys(self._layouts, quantizing.HEAD_FORMAT)
        paths = {module: path for path, module in base.named_modules()}
        for layer in getattr(base, family.layers):
            for module, layouts in quantizing.layouts_in(layer, family).items():
                self._layouts[module] = layouts
                self._formats[module] = settings["modules"].get(paths[module], settings["format"])
        is_tied = "lm_head.weight" in model.all_tied_weights_keys
        self._tied = model.lm_head if is_tied else None
        for module, layouts in self._layouts.items():
            device = next(module.parameters()).device
            for name, layout in layouts.items():
                shape = torch.zeros(len(layout.shape), dtype=torch.int64, device=device)
                setattr(module, name, nn.Parameter(shape, False))
            if module is self._tied:
                module.weight = model.get_input_embeddings().weight
                continue
            for name, param in quantizing.empty_params(
                layouts, self._formats[module], device
            ).items():
                setattr(module, name, param)

    def check_count(self, files: WeightFiles) -> None:
        """For a loader that would draw missing tensors at random, and pass over spare ones."""
        wanted = sum(
            len(each) for module, each in self._layouts.items() if module is not self._tied
        )
        if (found := sum(name.endswith("_codes") for name in files.tensors())) != wanted:
            raise ValueError(f"it has {found} quantized matrices, and its configuration {wanted}")

    def fill(self) -> None:
        """Once they are read, their modules become quantized ones."""
        model = self._model
        paths = {module: path for path, module in model.named_modules()}
        for module, layouts in self._layouts.items():
            for name, layout in layouts.items():
                if (found := tuple(getattr(module, name).tolist())) != layout.shape:
                    raise ValueError(
                        f"{paths[module]}.{name} has shape {found}, not {layout.shape}"
                    )
        for module, layouts in self._layouts.items():
            if module is self._tied:
                quantizing.tie(module, model.get_input_embeddings())
            else:
                quantizing.become(module, self._formats[module], layouts, {}, self._dtype)
        model.requires_grad_(False)
        quantizing.finish(model)


def contents(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the texts of the model's folder, each by name."""
    if not (hasattr(model, "lm_head") and model.can_generate()):
        refuse_saving()
    base, family = quantizing.decoder_of(model)
    tensors = model.state_dict()
    for name in tensors:
        if "lora_" in name or ".base_layer." in name or ".modules_to_save." in name:
            raise DsAccelError(
                f"{name} is an adapter's, and a quantized model is saved without one; save the "
                "adapter, or merge it and quantize with ds-accel quantize"
            )
        if type(tensors[name]) is not Tensor or name.endswith("tensor_parallel_rank"):
            raise DsAccelError("a quantized model cannot be saved while it is split over ranks")
    config, embedding = copy.deepcopy(model.config), model.get_input_embeddings()
    is_tied = model.lm_head.weight_codes is embedding.weight_codes
    for name in ("weight", *embedding.stored()) if is_tied else ():
        del tensors[f"lm_head.{name}"]
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied
    config.architectures = [type(model).__name__]
    for each in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        each.dtype = model.dtype
    formats = dict(_formats_in(getattr(base, family.layers), family.layers))
    format = min(formats.values(), key=lambda each: FORMATS[each].bits)
    config.quantization_config = {
        **{"quant_method": METHOD, "version": VERSION, "format": format},
        "modules": {path: own for path, own in formats.items() if own != format},
        "checksum": _checksum(tensors),
    }
    texts = {"config.json": config, "generation_config.json": model.generation_config}
    return tensors, {name: settings.to_json_string() for name, settings in texts.items()}


def _formats_in(layers: nn.Module, prefix: str) -> Iterable[tuple[str, str]]:
    modules = layers.named_modules(prefix=prefix)
    return ((path, m.format) for path, m in modules if isinstance(m, QuantizedModule))


class Saving(Method):
    """A quantized model's `save_pretrained`.

    In `load(...).save_pretrained(...)` the model is gone before the call, so its parts are kept.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._kind = type(module)
        self._parts = {k: v for k, v in vars(module).items() if not isinstance(v, Method)}

    def _model(self) -> nn.Module:
        if (model := self._module()) is None:
            vars(model := object.__new__(self._kind)).update(self._parts)
        return model

    def __call__(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
    ) -> None:
        if unknown := [name for name in ("push_to_hub", "variant") if options.get(name)]:
            raise DsAccelError(f"a quantized model's save_pretrained does not take {unknown[0]}")
        tensors, texts = contents(self._model())
        if not is_main_process:
            return
        (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
        draft = (
            folder / f".{WEIGHTS}.part"
        )  # the model may be mapped from the file that it replaces
        try:
            with draft.open("wb") as file:
                file.write(header(tensors, {"format": "pt"}))
                file.writelines(bytes_of(tensors[name]) for name in write_order(tensors))
            draft.replace(folder / WEIGHTS)
        finally:
            draft.unlink(missing_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
