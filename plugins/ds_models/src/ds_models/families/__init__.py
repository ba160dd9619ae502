"""The families: one for each file in this folder, and those of other packages."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from importlib import import_module
from typing import Any

import importlib_metadata

from ds_accel import PluginWarning
from ds_models.family import Family

GROUP = "ds_models.families"


@functools.cache
def installed() -> dict[str, tuple[Family, str]]:
    """By `model_type`, each with the package that it comes from."""
    own = (import_module(f"{__name__}.{m.name}").FAMILY for m in pkgutil.iter_modules(__path__))
    found = {family.model_type: (family, "ds-accel-models") for family in own}
    for entry in importlib_metadata.entry_points(group=GROUP):
        try:
            if not isinstance(family := entry.load(), Family):
                raise TypeError(f"{entry.value} is not a ds_models.Family")
            if family.model_type in found:
                raise ValueError(f"{found[family.model_type][1]} has {family.model_type} already")
            found[family.model_type] = family, entry.dist.name if entry.dist else entry.module
        except Exception as error:  # one package's fault must not take the other families away
            message = f"the family {entry.name!r} is left out: {error}"
            warnings.warn(message, PluginWarning, stacklevel=2)
    return dict(sorted(found.items()))


def names() -> str:
    return ", ".join(installed())


def of_config(config: Any) -> Family | None:
    """That of its text model."""
    family, _ = installed().get(config.get_text_config().model_type, (None, ""))
    return family if family and config.model_type in (family.model_type, *family.wrappers) else None


def notes_on(config: Any) -> list[str]:
    unfused = f"{config.model_type} is not a fused family, so it runs on transformers' own code"
    return [] if of_config(config) else [unfused]


def of_class(kind: type) -> Family | None:
    """The family whose code defines this class, or a class that it derives from."""
    homes = {each.__module__ for each in kind.__mro__}
    return next((family for family, _ in installed().values() if family.home in homes), None)


def decoder_of(model: Any) -> tuple[Any, Family] | None:
    """The bare text model inside a transformers model, if it is of a family."""
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel) or not (family := of_config(model.config)):
        return None
    base = getattr(model.base_model, "language_model", model.base_model)
    return (base, family) if isinstance(base, family.base_class) else None
