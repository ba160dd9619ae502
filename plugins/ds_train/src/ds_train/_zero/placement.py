"""Bringing a model to its device and dtype, equal on all ranks, one module at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_accel.distributed import broadcast
from ds_accel.tensors import move_in_place
from ds_accel.weights import Source
from ds_train import _internals
from ds_train._zero import buffer_sync, meta_init
from ds_train._zero.meta_init import Initializer


def dtype_of(
    module: nn.Module, name: str, tensor: Tensor, dtype: torch.dtype | None
) -> torch.dtype:
    # Running statistics and rotary frequencies need more than bf16's eight bits.
    delicate = has_running_statistics(module) or name.endswith("inv_freq")
    return dtype if dtype and tensor.is_floating_point() and not delicate else tensor.dtype


def has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, _internals.NORMS) and module.track_running_stats


def place(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    init: Initializer | None = None,
    units: Collection[nn.Module] = (),
    shard: Callable[[nn.Module], object] = lambda unit: None,
    sources: Mapping[Tensor, Source] | None = None,
    exact: Collection[tuple[nn.Module, str]] = (),
) -> None:
    """Each of `units` is sharded as soon as it is placed, so the whole model is never in memory.

    Tensors on the meta device are read from `sources`, if there are any, or else initialised.
    The `exact` ones keep their dtypes.
    """
    initializes = sources is None and meta_init.is_meta(model)
    initializers = meta_init.initializers(model, init) if initializes else {}
    prefixes = {module: name and f"{name}." for name, module in model.named_modules()}
    allocated: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    unread: dict[Tensor, tuple[nn.Module, str, Source]] = {}
    visited: set[nn.Module] = set()
    sharded: set[nn.Module] = set()

    def wanted(module: nn.Module, name: str, tensor: Tensor) -> torch.dtype:
        return dtype_of(module, name, tensor, None if (module, name) in exact else dtype)

    def allocate(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        if sources is None:
            return meta_init.unset_like(tensor, device)
        data = torch.empty(tensor.shape, dtype=wanted(module, name, tensor), device=device)
        real = meta_init.in_place_of(tensor, data)
        if units and name in _internals.own_parameters(module):
            # It is read into its shard later, so the pages of the whole are never written.
            unread[real] = module, name, sources[tensor]
        else:
            sources[tensor].read_into(data, None)
        return real

    def settle(root: nn.Module) -> None:
        for module in root.modules():
            if module not in sharded:
                for name, tensor in meta_init.own_tensors(module):
                    if initializes and meta_init.is_unset(tensor):
                        raise ValueError(f"initialising left {prefixes[module]}{name} unset")
                    tensor.grad = None
                    move_in_place(tensor, device, wanted(module, name, tensor))
                    if name in _internals.own_parameters(module) and tensor not in unread:
                        broadcast(tensor)

    def visit(module: nn.Module) -> None:
        visited.add(module)
        for name, tensor in meta_init.own_tensors(module):
            if tensor.is_meta or (sources and tensor in sources):
                if tensor not in allocated:
                    allocated[tensor] = allocate(module, name, tensor)
                setattr(module, name, allocated[tensor])
        for child in module.children():
            if child not in visited:
                visit(child)
        if initializer := initializers.get(module):
            with _unlike_other_ranks(device, not sharded.isdisjoint(module.modules())):
                initializer(module)
        if module in units or module is model:
            settle(module)
        if module in units:
            whole = set(module.parameters())
            shard(module)
            sharded.update(module.modules())
            for tensor in whole & unread.keys():
                _read_shard(*unread.pop(tensor))
            for tensor in [old for old, new in allocated.items() if new in whole]:
                del allocated[tensor]  # or the whole weights would outlive their sharding

    with torch.no_grad():
        visit(model)
    buffer_sync.start_alike(model)


def _read_shard(module: nn.Module, name: str, source: Source) -> None:
    rows = getattr(module, name).to_local()
    first = -(-len(source.like) // dist.get_world_size()) * dist.get_rank()  # as torch.chunk has it
    if len(rows):
        source.read_into(rows, slice(first, first + len(rows)))


@contextlib.contextmanager
def _unlike_other_ranks(device: torch.device, needed: bool) -> Iterator[None]:
    """A parent may redraw weights that are sharded already, and equal seeds give equal shards."""
    if not needed:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(int(torch.randint(2**62, (), device="cpu")) + dist.get_rank())
        yield
