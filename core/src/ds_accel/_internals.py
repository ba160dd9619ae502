"""Every private name of torch that the core uses, each with a public fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel.private_api import find

REPLICATE = "_replicate_for_data_parallel"  # how DataParallel copies a module
_TensorGuards = find("torch._C:_dynamo.guards.TensorGuards")
_version = find("torch:Tensor._version")
_world = find("torch.distributed.distributed_c10d:_world")


def _looks_like_zerotensor(tensor: Tensor) -> bool:
    return not tensor.data_ptr() and tensor.untyped_storage().nbytes() > 0


# Autograd makes these stand-ins for zeros, which have no memory.
is_zerotensor: Callable[[Tensor], bool]
is_zerotensor = find("torch:Tensor._is_zerotensor", _looks_like_zerotensor)


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that as many tensors have the type, dtype, device and layout that these have."""
    # The compiler's C++ guard is five times faster than asking each tensor from Python.
    with contextlib.suppress(TypeError):  # it is gone, or takes other arguments
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
        return check
    layouts = list(map(_layout, tensors))
    return lambda *others: list(map(_layout, others)) == layouts


def _layout(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    is_read_only = tensor.is_inference() and not torch.is_inference_mode_enabled()
    flags = tensor.is_neg(), tensor.is_conj(), is_zerotensor(tensor), is_read_only
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), flags


def version_representatives(tensors: Sequence[Tensor]) -> list[int]:
    """Positions whose version counters, between them, are those of all the tensors."""
    tracked = [i for i, tensor in enumerate(tensors) if not tensor.is_inference()]
    if not tracked or _version is None:
        return tracked
    before = [tensors[i]._version for i in tracked]
    torch.autograd.graph.increment_version(tensors[tracked[0]])  # to see which move with it
    unmoved = (i for i, was in zip(tracked, before, strict=True) if tensors[i]._version == was)
    return [tracked[0], *unmoved]


def local_shard(tensor: Any) -> Any:
    """A DTensor's own part, sharing its memory. Anything else is returned as it is."""
    shard = getattr(tensor, "_local_tensor", None)
    if shard is not None:
        return shard
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def add_one(tensors: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(list(tensors), 1)
    else:
        for tensor in tensors:
            tensor.add_(1)


class _PublicWorld:
    _default_pg = property(lambda _: dist.group.WORLD)


world = _world if hasattr(_world, "_default_pg") else _PublicWorld()


def default_group() -> Any:
    return world._default_pg


def lazy_call(module: Any, function: Callable[[], object]) -> None:
    """Where the device's module cannot put the call off, it is made now."""
    getattr(module, "_lazy_call", lambda _: function())(function)


def ignored_keys(model: Any) -> list[str]:
    """A transformers model's. Without them, a tensor that the model lacks is refused by name."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or [])
