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
from torch.utils._pytree import tree_map_only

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
    names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    visited: set[nn.Module] = set()
    sharded: set[nn.Module] = set()

    def settle(root: nn.Module) -> None:
        for module in root.modules():
            if module not in sharded:
                for name, tensor in _own(module):
                    if from_meta and tensor.is_floating_point() and tensor.isnan().any():
                        raise ValueError(f"initialising left {names[id(tensor)]} unset")
                    _move(tensor, device, dtype_of(module, name, tensor, dtype))

    def visit(module: nn.Module) -> None:
        visited.add(module)
        for _, tensor in _own(module):
            if tensor.is_meta:
                _allocate(tensor, device)
        for child in module.children():
            if child not in visited:
                visit(child)
        if from_meta:
            with _unlike_other_ranks(device, not sharded.isdisjoint(module.modules())):
                (init or _reset)(module)
        if module in units or module is model:
            settle(module)
        if module in units:
            shard(module)
            sharded.update(module.modules())

    with torch.no_grad():
        visit(model)


def cast_inputs(model: nn.Module, dtype: torch.dtype) -> None:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, cast, (args, kwargs))

    model.register_forward_pre_hook(hook, with_kwargs=True)


def broadcast(tensor: Tensor) -> None:
    """Take rank 0's values."""
    data = tensor.data
    contiguous = data.contiguous()
    dist.broadcast(contiguous.view(-1).view(torch.uint8), 0)
    if contiguous is not data:
        data.copy_(contiguous)


def _own(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _allocate(tensor: Tensor, device: torch.device) -> None:
    # NaN shows what no initialiser reaches. Swapping keeps the object, and so keeps it tied.
    real = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device=device)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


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
