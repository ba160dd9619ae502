"""`prepare(weights=...)`: matching stored tensors to a model's, before any is read."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ds_accel.weights import Source, WeightFiles, convert
from ds_train import _meta, _names, _pretrained

_NAMED = 5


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
            stored = {
                name: source
                for name, source in stored.items()
                if name in keys or not _pretrained.is_obsolete(base, name)
            }
            if base.can_generate():
                self._generation_config = files.fetch("generation_config.json")
        present = {tensor: [n for n in aliases if n in stored] for tensor, aliases in names.items()}
        # peft's copy of a tied head has only the head's name, and starts as the original does.
        by_alias = {
            name: present[t] for t, aliases in names.items() if present[t] for name in aliases
        }
        present = {t: found or by_alias.get(names[t][0], []) for t, found in present.items()}
        self.sources = {tensor: stored[found[0]] for tensor, found in present.items() if found}

        # In a meta model, what the user has given real values is new, such as another head.
        is_meta = any(param.is_meta for param in model.parameters())
        missing = [
            names[tensor][0]
            for tensor, found in present.items()
            if not found and tensor not in self._adapters and (tensor.is_meta or not is_meta)
        ]
        if is_meta:
            inside = {*names, *(buffer for _, buffer in _names.buffers(model, persistent=False))}
            outside = [*model.named_parameters(), *model.named_buffers()]
            missing += [name for name, t in outside if t.is_meta and t not in inside]
        faults = [
            _list("they lack", missing),
            _list("the model has no", sorted(stored.keys() - keys)),
            _list("", [m for t, found in present.items() for m in _misfits(t, found, stored)]),
        ]
        if any(faults):
            listed = "; ".join(filter(None, faults))
            raise ValueError(f"the weights in {files.name} do not fit: {listed}")

    def complete_model(self, init: _meta.Initializer | None) -> None:
        """Give the model what the files do not hold."""
        _meta.compute_buffers(self._model, init)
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


def _misfits(tensor: Tensor, names: list[str], stored: Mapping[str, Source]) -> list[str]:
    for name in names:
        like = stored[name].like
        if like.shape != tensor.shape:
            return [f"{name} has shape {tuple(like.shape)}, not {tuple(tensor.shape)}"]
        if like.is_floating_point() != tensor.is_floating_point():
            return [f"{name} is {like.dtype}, not {tensor.dtype}"]
    return [
        f"{names[0]} and {name} differ, but the model ties them"
        for name in names[1:]
        if not stored[names[0]].equals(stored[name])
    ]


def _list(opening: str, items: Collection[str]) -> str:
    if not items:
        return ""
    more = f" and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return f"{opening} {', '.join(list(items)[:_NAMED])}{more}".lstrip()
