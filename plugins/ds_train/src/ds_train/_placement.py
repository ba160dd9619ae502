"""Bringing a model to its device and dtype, equal on all ranks, one module at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map

_UNSET_BYTE = 0xA5

Initializer = Callable[[nn.Module], object]


def dtype_of(
    module: nn.Module, name: str, tensor: Tensor, dtype: torch.dtype | None
) -> torch.dtype:
    # Running statistics and rotary frequencies need more than bf16's eight bits.
    delicate = has_running_statistics(module) or name.endswith("inv_freq")
    return dtype if dtype and tensor.is_floating_point() and not delicate else tensor.dtype


def has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, _NormBase) and module.track_running_stats


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def check_initializable(model: nn.Module, init: Initializer | None) -> None:
    if not is_meta(model):
        return
    for name, param in model.named_parameters():
        if not param.is_meta:
            raise ValueError(f"the model is on the meta device, except for {name}")
    for name, module in model.named_modules():
        if (
            init is None
            and not _own_initializer(module)
            and any(t.is_meta for _, t in _own(module))
        ):
            raise ValueError(
                f"{name or 'the model'} ({type(module).__name__}) is on the meta device and has no "
                "reset_parameters(); pass init=, a function that initialises one module"
            )


def place(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    init: Initializer | None,
    units: Collection[nn.Module],
    shard: Callable[[nn.Module], object],
) -> None:
    """Each of `units` is sharded as soon as it is placed, so the whole model is never in memory."""
    from_meta = is_meta(model)
    prefixes = {module: name and f"{name}." for name, module in model.named_modules()}
    allocated: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    visited: set[nn.Module] = set()
    sharded: set[nn.Module] = set()

    def settle(root: nn.Module) -> None:
        for module in root.modules():
            if module not in sharded:
                for name, tensor in _own(module):
                    if from_meta and _is_unset(tensor):
                        raise ValueError(f"initialising left {prefixes[module]}{name} unset")
                    _move(tensor, device, dtype_of(module, name, tensor, dtype))

    def visit(module: nn.Module) -> None:
        visited.add(module)
        for name, tensor in _own(module):
            if tensor.is_meta:
                if tensor not in allocated:
                    allocated[tensor] = _unset_like(tensor, device)
                setattr(module, name, allocated[tensor])
        for child in module.children():
            if child not in visited:
                visit(child)
        if from_meta:
            with _unlike_other_ranks(device, not sharded.isdisjoint(module.modules())):
                (init or _reset)(module)
        if module in units or module is model:
            settle(module)
        if module in units:
            whole = set(module.parameters())
            shard(module)
            sharded.update(module.modules())
            for tensor in [old for old, new in allocated.items() if new in whole]:
                del allocated[tensor]  # or the whole weights would outlive their sharding

    with torch.no_grad():
        visit(model)


def cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    def differs(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != dtype

    def cast(argument: Any) -> Any:
        if not any(map(differs, tree_leaves(argument))):
            return argument  # itself, since the model may write to a container
        return tree_map(lambda leaf: leaf.to(dtype) if differs(leaf) else leaf, argument)

    def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}

    model.register_forward_pre_hook(hook, with_kwargs=True)


def broadcast(tensor: Tensor) -> None:
    """Take rank 0's values."""
    data = tensor.data
    contiguous = data.contiguous()
    dist.broadcast(contiguous.view(-1).view(torch.uint8), 0)
    if contiguous is not data:
        data.copy_(contiguous)


def _own(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(n, t) for n, t in (module._parameters | module._buffers).items() if t is not None]


def _unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Real memory, marked so that what no initialiser reaches can be found."""
    real = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if real.is_floating_point():
        real.fill_(math.nan)
    else:
        real.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    return real


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.flatten().view(torch.uint8) == _UNSET_BYTE).all())


def _move(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    tensor.grad = None
    tensor.data = tensor.data.to(device, dtype)
    broadcast(tensor)


def _own_initializer(module: nn.Module) -> Any:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _reset(module: nn.Module) -> None:
    if initializer := _own_initializer(module):
        initializer()


@contextlib.contextmanager
def _unlike_other_ranks(device: torch.device, needed: bool) -> Iterator[None]:
    """A parent may redraw weights that are sharded already, and equal seeds give equal shards."""
    if not needed:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(int(torch.randint(2**62, (), device="cpu")) + dist.get_rank())
        yield
