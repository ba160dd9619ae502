"""Giving values to tensors that were built on the meta device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ds_train import _internals

_UNSET_BYTE = 0xA5

Initializer = Callable[[nn.Module], object]


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    own = {**_internals.own_parameters(module), **_internals.own_buffers(module)}
    return [(name, tensor) for name, tensor in own.items() if tensor is not None]


def initializers(model: nn.Module, init: Initializer | None) -> dict[nn.Module, Initializer]:
    """`init`, or else the rule of the nearest transformers model, or else the module's own."""
    if init is not None:
        return dict.fromkeys(model.modules(), init)
    found: dict[nn.Module, Initializer] = {
        module: _reset for module in model.modules() if _internals.own_initializer(module)
    }
    for outer in model.modules():
        if initializer := _internals.model_initializer(outer):
            found.update(dict.fromkeys(outer.modules(), initializer))
    return found


def check_initializable(model: nn.Module, init: Initializer | None) -> None:
    if not is_meta(model):
        return
    for name, param in model.named_parameters():
        if not param.is_meta:
            raise ValueError(f"the model is on the meta device, except for {name}")
    known = initializers(model, init)
    for name, module in model.named_modules():
        if module not in known and any(t.is_meta for _, t in own_tensors(module)):
            raise ValueError(
                f"{name or 'the model'} ({type(module).__name__}) is on the meta device and has no "
                "reset_parameters(); pass init=, a function that initialises one module"
            )
        if init is None and hasattr(module, "lora_A"):
            raise ValueError(f"{name} has an adapter on the meta device; pass weights= or init=")


def compute_buffers(model: nn.Module, init: Initializer | None) -> None:
    """Fill the non-persistent buffers, which no file holds. On an error they stay as they were.

    The weights are still on the meta device, so an initialiser's work on them costs nothing.
    """
    modules = dict(model.named_modules())
    wanted = [
        (prefix, name, buffer)
        for prefix, module in modules.items()
        for name, buffer in _internals.own_buffers(module).items()
        if buffer is not None and buffer.is_meta and name in _internals.non_persistent(module)
    ]
    known = initializers(model, init) if wanted else {}
    real = {buffer: unset_like(buffer, torch.device("cpu")) for _, _, buffer in wanted}
    for prefix, name, buffer in wanted:
        setattr(modules[prefix], name, real[buffer])
    try:
        for prefix, name, _ in wanted:
            path = prefix.split(".") if prefix else []
            for depth in reversed(range(len(path) + 1)):  # its module, and then those around it
                module = modules[".".join(path[:depth])]
                if module in known and is_unset(getattr(modules[prefix], name)):
                    with torch.no_grad():
                        known[module](module)
            if is_unset(getattr(modules[prefix], name)):
                raise ValueError(
                    f"{'.'.join([*path, name])} is a non-persistent buffer on the meta device; "
                    "pass init=, a function that computes one module's buffers"
                )
    except BaseException:
        for prefix, name, buffer in wanted:
            setattr(modules[prefix], name, buffer)
        raise


def unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Real memory, marked so that what no initialiser reaches can be found."""
    data = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if data.is_floating_point():
        data.fill_(math.nan)
    else:
        data.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return in_place_of(tensor, data)


def in_place_of(tensor: Tensor, data: Tensor) -> Tensor:
    real = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(real).update(vars(tensor))
    return real


def is_unset(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return True
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.flatten().view(torch.uint8) == _UNSET_BYTE).all())


def _reset(module: nn.Module) -> None:
    _internals.own_initializer(module)()
