"""Every operator, as the host's kernel on the same memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torch_acme.memory import on_metadata, to_device, to_host

aten = torch.ops.aten
_VIEWS = (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor, aten.is_set_to.default),
    aten.set_.source_Storage,
)
_TAKE_HOST_TENSORS = ("aten::_copy_from", "aten::index.", "aten::_index_put_impl_")
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def register() -> None:
    _libraries[0].fallback(_run_on_host, "PrivateUse1")
    kernels = {view: partial(on_metadata, view) for view in _VIEWS}
    kernels |= {aten._copy_from.default: _copy, aten.resize_.default: _resize}
    for operator in (aten.convolution.default, aten.convolution_backward.default):
        kernels[operator] = partial(_run_on_host, operator)  # these never reach the fallback
    kernels[aten.histc.default] = _count
    for operator, kernel in kernels.items():
        _libraries[1].impl(operator, kernel, "PrivateUse1")


def _run_on_host(operator: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
    originals: dict[int, Tensor] = {}

    def down(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and value.ndim and not operator.name().startswith(_TAKE_HOST_TENSORS):
            raise RuntimeError(f"{operator.name()} expected all tensors to be on Acme")
        if value.is_cpu:
            return value
        # An empty result may be resized by the kernel, which borrowed memory cannot be.
        host = to_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        originals[id(host)] = value
        return host

    def up(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return to_device(value)
        return original if original.shape == value.shape else original.set_(to_device(value))

    args, kwargs = tree_map(down, (args, kwargs))
    # A number in a tensor's place arrives as a number, which only another overload takes.
    declared = zip(operator._schema.arguments, args, strict=False)
    has_number = any(str(a.type) == "Tensor" and isinstance(x, int | float) for a, x in declared)
    return tree_map(up, (operator.overloadpacket if has_number else operator)(*args, **kwargs))


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    target_on_host, source_on_host = (x if x.is_cpu else to_host(x) for x in (target, source))
    target_on_host.copy_(source_on_host)
    return target


def _count(values: Tensor, *bins: Any) -> Tensor:
    """Off the host, transformers gives it integers, which the host's kernel does not take."""
    return to_device(to_host(values).float().histc(*bins).to(values.dtype))


def _resize(tensor: Tensor, size: list[int], memory_format: Any = None) -> Tensor:
    if list(tensor.shape) == size:
        return tensor
    return tensor.set_(to_device(to_host(tensor).clone().resize_(size)))
