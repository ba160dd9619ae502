"""Choosing the modules that FSDP gathers and frees as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from ds_train._placement import has_running_statistics

_WORTH_A_COLLECTIVE = 2**20  # elements; in a small model, a fiftieth of it


def choose_units(
    model: nn.Module, wanted: Iterable[nn.Module] | None, mixed_dtypes: bool
) -> list[nn.Module]:
    """The model itself, and its repeated blocks unless `wanted` names others."""
    owners = _uses(model)

    def is_self_contained(module: nn.Module) -> bool:
        return all(owners[param] == count for param, count in _uses(module).items())

    if wanted is None:
        units = list(filter(is_self_contained, _blocks(model, _size(model))))
    else:
        units, inside = list(wanted), set(model.modules())
        for unit in units:
            if unit not in inside or not _can_be_called(unit) or not is_self_contained(unit):
                raise ValueError(
                    f"cannot shard this {type(unit).__name__} alone: a unit must be part of the "
                    "model, have a forward(), and share no parameter with the rest"
                )
    if mixed_dtypes:  # these stay in fp32, and a unit has one dtype
        units += [m for m in model.modules() if has_running_statistics(m) and _size(m)]
    return [*units, model]


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        size = _size(child)
        # Experts inside a block stay with it: ranks may call different ones.
        inner = list(_blocks(child, total)) if not is_stack or size > total / 2 else []
        if inner and (not is_stack or any(isinstance(m, nn.ModuleList) for m in child.modules())):
            yield from inner
        elif is_stack and not _can_be_called(child):
            yield from _blocks(child, total)
        elif is_stack and size >= min(_WORTH_A_COLLECTIVE, total / 50):
            yield child


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(param for _, param in module.named_parameters(remove_duplicate=False))
