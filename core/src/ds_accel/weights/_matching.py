"""Accounting for every stored tensor and every tensor of a model, before any is read."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor

from ds_accel.weights._source import Source

_NAMED = 5


def match(
    stored: Mapping[str, Source],
    names: Mapping[Tensor, list[str]],
    optional: Collection[Tensor] = (),
) -> dict[Tensor, Source]:
    """Each tensor's source. A tied one has several `names`. Raises ValueError unless all fit."""
    present = {tensor: [n for n in aliases if n in stored] for tensor, aliases in names.items()}
    # peft's copy of a tied head has only the head's name, and starts as the original does.
    by_alias = {name: present[t] for t, aliases in names.items() if present[t] for name in aliases}
    present = {t: found or by_alias.get(names[t][0], []) for t, found in present.items()}
    missing = [names[t][0] for t, found in present.items() if not found and t not in optional]
    faults = [
        _list("they lack", missing),
        _list("the model has no", sorted(stored.keys() - by_alias.keys())),
        _list("", [m for t, found in present.items() for m in _misfits(t, found, stored)]),
    ]
    if any(faults):
        raise ValueError("; ".join(filter(None, faults)))
    return {tensor: stored[found[0]] for tensor, found in present.items() if found}


def _misfits(tensor: Tensor, names: list[str], stored: Mapping[str, Source]) -> list[str]:
    for name in names:
        like = stored[name].like
        if like.shape != tensor.shape:
            return [f"{name} has shape {tuple(like.shape)}, not {tuple(tensor.shape)}"]
        is_unscaled = like.is_floating_point() and like.element_size() == 1 < tensor.element_size()
        if like.is_floating_point() != tensor.is_floating_point() or is_unscaled:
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
