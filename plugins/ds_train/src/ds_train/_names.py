"""Naming a model's tensors as if nothing had wrapped it."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ds_train import _internals


def unwrap(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get(_internals.COMPILED)
    return model if inner is None else unwrap(inner)


def plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _internals.WRAPPED)


def parameter_names(module: nn.Module) -> dict[Tensor, str]:
    return {param: plain(name) for name, param in module.named_parameters()}


def buffers(model: nn.Module, persistent: bool) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        for name, buffer in _internals.own_buffers(module).items():
            if buffer is not None and (name in _internals.non_persistent(module)) != persistent:
                yield plain(f"{prefix}.{name}" if prefix else name), buffer
