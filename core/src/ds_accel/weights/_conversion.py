"""Giving stored tensors the names and shapes that they have in a transformers model."""

from __future__ import annotations

import copy
import functools
import re
import statistics
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ds_accel import _internals
from ds_accel.weights._source import Source

_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
_FP8_BLOCK = 128


def convert(model: Any, stored: Mapping[str, Source], keys: Collection[str]) -> dict[str, Source]:
    """Stored tensors as `from_pretrained` would take them: renamed, and some joined or split.

    fp8 weights are scaled. What the model is known not to need, such as old buffers, is left out.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    stored = _scaled(stored)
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
    obsolete = re.compile("|".join([*_OBSOLETE, *_internals.ignored_keys(model)]))
    return {name: s for name, s in result.items() if name in known or not obsolete.search(name)}


def _scaled(stored: Mapping[str, Source]) -> dict[str, Source]:
    """An fp8 matrix has one scale, or one for each row, or one for each block."""

    def read(weight: Source, scales: Source, blocks: list[int], rows: slice | None) -> Tensor:
        factors = scales.read(None).float().reshape(*scales.like.shape[:1] or [1], -1)
        places = [
            torch.arange(n) // size for n, size in zip(weight.like.shape, blocks, strict=True)
        ]
        return weight.read(rows).float() * factors[places[0][rows or ...]][:, places[1]]

    result = dict(stored)
    for name, weight in stored.items():
        key = next((k for k in (f"{name}_scale_inv", f"{name}_scale") if k in stored), None)
        if key and weight.like.dtype == torch.float8_e4m3fn and weight.like.ndim == 2:
            sizes = list(zip(weight.like.shape, (*stored[key].like.shape, 1, 1), strict=False))
            blocks = [n if count == 1 else 1 if count == n else _FP8_BLOCK for n, count in sizes]
            if all(-(-n // b) == count for (n, count), b in zip(sizes, blocks, strict=True)):
                reader = functools.partial(read, weight, result.pop(key), blocks)
                result[name] = Source(weight.like.float(), reader)
                for rounding in ("input_scale", "activation_scale"):  # of inputs, which stay floats
                    result.pop(name.removesuffix("weight") + rounding, None)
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

    _check_series(parts)
    try:
        shapes = run(lambda source: source.like)
    except RuntimeError as error:
        raise ValueError(f"the weights that make up {target} do not fit: {error}") from None
    return {name: Source(t, functools.partial(read, name), False) for name, t in shapes.items()}


def _check_series(parts: list[tuple[str, str, Source]]) -> None:
    """Experts are stacked in the order of their names, whatever their numbers."""
    series: dict[tuple[str, str], dict[int, tuple[int, ...]]] = {}
    for name, pattern, source in parts:
        if "*" in pattern and (found := re.fullmatch(r"(.*\.)(\d+)(\..*)", name)):
            series.setdefault((found[1], found[3]), {})[int(found[2])] = tuple(source.like.shape)
    count = max(map(len, series.values()), default=0)
    for (start, end), shapes in series.items():
        usual = statistics.mode(shapes.values())
        for number in range(count):
            if number not in shapes:
                raise ValueError(f"the weights lack {start}{number}{end}")
            if shapes[number] != usual:
                raise ValueError(f"{start}{number}{end} has shape {shapes[number]}, not {usual}")
