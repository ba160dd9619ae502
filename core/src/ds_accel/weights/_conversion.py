"""Giving stored tensors the names and shapes that they have in a transformers model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor

from ds_accel.weights._source import Source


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
