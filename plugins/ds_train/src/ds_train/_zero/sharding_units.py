"""Choosing the modules that FSDP gathers and frees as one, if it can shard the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from ds_train._zero.placement import dtype_of, has_running_statistics

_WORTH_A_COLLECTIVE = 2**20  # elements; in a small model, a fiftieth of it


def choose_units(
    model: nn.Module, wanted: Iterable[nn.Module] | None, dtype: torch.dtype | None
) -> list[nn.Module]:
    """The model itself, and its repeated blocks unless `wanted` names others."""
    _check_shardable(model)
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
    dtypes = {
        param: dtype_of(module, name, param, dtype)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
    }
    if torch.bfloat16 in dtypes.values():  # these may stay in fp32, and a unit has one dtype
        units += [
            module
            for module in model.modules()
            if has_running_statistics(module)
            and any(dtypes[param] == torch.float32 for param in module.parameters())
        ]
    units.append(model)
    _check_dtypes(model, units, dtypes)
    return units


def mixed_dtypes(trained: Mapping[str, torch.dtype]) -> str | None:
    """Why one unit cannot train these parameters, if it cannot."""
    examples = {dtype: name for name, dtype in trained.items()}
    if len(examples) < 2:
        return None
    listed = " and ".join(f"{name} in {dtype}" for dtype, name in examples.items())
    return (
        f"stages 2 and 3 cannot train {listed} in one unit; give prepare() one dtype=, "
        "or units= that part them, or use stage 1"
    )


def _check_shardable(model: nn.Module) -> None:
    if isinstance(model, nn.ModuleList | nn.ModuleDict) and not _can_be_called(model):
        raise ValueError(
            f"stages 2 and 3 cannot shard a bare {type(model).__name__}; put it in a module"
        )
    for name, param in model.named_parameters():
        if param.ndim == 0:
            raise ValueError(f"stages 2 and 3 cannot shard the scalar {name}; give it shape (1,)")
    for name, module in model.named_modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        if module.sparse or module.max_norm is not None:
            # max_norm rescales the weight in forward, which would change only a gathered copy.
            option = "sparse=True" if module.sparse else "max_norm"
            raise ValueError(
                f"stages 2 and 3 cannot shard {name or 'an embedding'} with {option}; "
                "leave that option out, or use stage 1"
            )


def _check_dtypes(
    model: nn.Module, units: list[nn.Module], dtypes: Mapping[nn.Parameter, torch.dtype]
) -> None:
    from_outside_in = [module for module in model.modules() if module in units]
    owners = {param: unit for unit in from_outside_in for param in unit.parameters()}
    trained: dict[nn.Module, dict[str, torch.dtype]] = {}
    for name, param in model.named_parameters():
        if param.requires_grad:
            trained.setdefault(owners[param], {})[name] = dtypes[param]
    for members in trained.values():
        if reason := mixed_dtypes(members):
            raise ValueError(reason)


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
