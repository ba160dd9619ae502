"""`prepare(weights=...)`: matching stored tensors to a model's, before any is read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ds_accel.weights import WeightFiles, convert, match
from ds_train import _names, _pretrained
from ds_train._zero import meta_init


class Weights:
    """Making one changes nothing. It raises ValueError unless the weights fit the model."""

    def __init__(self, model: nn.Module, where: str | os.PathLike[str]) -> None:
        self._model = model = _names.unwrap(model)
        self._base = base = _pretrained.base_of(model)
        files = WeightFiles(where)
        self._adapters = _pretrained.fresh_adapters(model)
        names = self._names_by_tensor()
        keys = {name for aliases in names.values() for name in aliases}
        stored = files.tensors()
        self._generation_config = None
        if _pretrained.is_transformers(base):
            stored = convert(base, stored, keys)
            if base.can_generate():
                self._generation_config = files.fetch("generation_config.json")
        # In a meta model, what the user has given real values is new, such as another head.
        is_meta = any(param.is_meta for param in model.parameters())
        optional = {t for t in names if t in self._adapters or (is_meta and not t.is_meta)}
        inside = {*names, *(buffer for _, buffer in _names.buffers(model, persistent=False))}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if is_meta and tensor.is_meta and tensor not in inside:
                names[tensor] = [name]
        try:
            self.sources = match(stored, names, optional)
        except ValueError as error:
            raise ValueError(f"the weights in {files.name} do not fit: {error}") from None

    def complete_model(self, init: meta_init.Initializer | None) -> None:
        """Give the model what the files do not hold."""
        meta_init.compute_buffers(self._model, init)
        for draw in dict.fromkeys(d for t, d in self._adapters.items() if t not in self.sources):
            draw()
        if self._generation_config:
            _pretrained.take_generation_config(self._base, self._generation_config)

    def _names_by_tensor(self) -> dict[Tensor, list[str]]:
        names: dict[Tensor, list[str]] = {}
        state: Mapping[str, Any] = self._base.state_dict(keep_vars=True)
        own = {*self._base.parameters(), *self._base.buffers()}
        for key, value in state.items():
            if not isinstance(value, Tensor) or value not in own:
                raise ValueError(f"{key} is no parameter or buffer, so weights= cannot load it")
            name = _names.plain(key)
            has_adapters = hasattr(self._model, "peft_config")
            names.setdefault(value, []).append(
                _pretrained.name_in_base(name) if has_adapters else name
            )
        return names
