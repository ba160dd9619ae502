"""Stages 2 and 3: FSDP2, made to behave as DDP does around buffers and unused parameters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from ds_accel import DsAccelError
from ds_train._host_buffers import BufferPool
from ds_train._placement import broadcast


def shard(unit: nn.Module, mesh: DeviceMesh, reshard: bool) -> None:
    for param in unit.parameters():
        if not param.is_contiguous():
            param.data = param.data.contiguous()
    unit.register_forward_hook(_own_outputs)
    sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    # FSDP keeps the tensors of its first gather, so that must not happen in inference mode.
    sharded.unshard()
    sharded.reshard()


def connect(model: Any, optimizer: torch.optim.Optimizer, find_unused_parameters: bool) -> None:
    if next(model.parameters()).is_cpu:
        pool = BufferPool()
        for module in model.modules():
            if isinstance(module, FSDPModule):
                pool.serve(module)
    model.no_sync = functools.partial(_no_sync, model)
    # A forward pass with no backward leaves gathered copies, which a step would make stale.
    optimizer.register_step_pre_hook(lambda *_: reshard(model))
    if any(True for _ in model.buffers()):
        model.register_forward_pre_hook(_BufferSync())
    if find_unused_parameters and dist.get_world_size() > 1:
        optimizer.register_step_pre_hook(_Usage(model).settle)


def reshard(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextlib.contextmanager
def _no_sync(model: FSDPModule) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


def _own_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    """FSDP hooks a unit's outputs, and an in-place operation on a view would drop that hook."""

    def is_view(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and leaf._is_view()

    if not any(map(is_view, tree_leaves(output))):
        return None
    return tree_map_only(Tensor, lambda t: t.clone() if is_view(t) else t, output)


class _BufferSync:
    """Rank 0's buffers hold for all, after every pass that may have changed them."""

    def __init__(self) -> None:
        self._due = False

    def __call__(self, model: nn.Module, args: Any) -> None:
        if self._due:
            for buffer in model.buffers():
                broadcast(buffer)
        self._due = torch.is_grad_enabled()


def _places(root: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    for module in root.modules():
        for name, param in module._parameters.items():
            if param is not None:
                yield (module, name), param


class _Usage:
    """Which parameters got a gradient, and in which order the units ran.

    FSDP takes it on trust that these are the same on every rank.
    """

    def __init__(self, model: Any) -> None:
        # By place rather than by name, since wrappers rewrite names.
        self._sharded = dict(_places(model))
        self._params = list(dict.fromkeys(self._sharded.values()))
        self._hooked: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self._route = 0
        self._fills_gaps = hasattr(model, "set_reduce_scatter_unused_params")
        if self._fills_gaps:
            model.set_reduce_scatter_unused_params(True)
        units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for number, unit in enumerate(units, start=1):
            unit.register_forward_pre_hook(functools.partial(self._enter, number))

    def _enter(self, number: int, unit: nn.Module, args: Any) -> None:
        self._route = (self._route * 1_000_003 + number) % (2**31 - 1)
        for place, gathered in _places(unit):
            # FSDP has just swapped in its gathered parameters, which it keeps from step to step.
            param = self._sharded.get(place, gathered)
            if gathered is not param and gathered.requires_grad and param not in self._hooked:
                self._hooked.add(param)
                gathered.register_post_accumulate_grad_hook(functools.partial(self._note, param))

    def _note(self, param: Tensor, gathered: Tensor) -> None:
        self._used.add(param)

    def settle(self, *_: object) -> None:
        facts = [self._route, *(p in self._used or p not in self._hooked for p in self._params)]
        self._route, self._used = 0, set()
        device = self._params[0].device
        extremes = torch.tensor(
            [facts, [-fact for fact in facts]], dtype=torch.int32, device=device
        )
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        highest, lowest = extremes[0].tolist(), (-extremes[1]).tolist()
        if highest[0] != lowest[0]:
            raise DsAccelError(
                "ranks ran different blocks of the model, which stages 2 and 3 cannot shard apart; "
                "name the blocks that every rank runs in prepare(units=...)"
            )
        if highest != lowest and not self._fills_gaps:
            raise DsAccelError("ranks used different parameters; that needs torch 2.13 or stage 1")
        for param, used in zip(self._params, highest[1:], strict=True):
            if not used:  # no gradient, rather than FSDP's zeros, or it would decay
                param.grad = None
