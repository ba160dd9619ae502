"""All use of FSDP2's private state. A `Unit` is one module that it gathers as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from ds_accel.private_api import find, missing, require

_PACKAGE = "torch.distributed.fsdp._fully_shard"
NAMES = (
    f"{_PACKAGE}._fsdp_common:TrainingState",
    f"{_PACKAGE}._fsdp_collectives:DefaultAllGather",
    f"{_PACKAGE}._fsdp_collectives:DefaultReduceScatter",
    "torch:Tensor._cdata",
    "torch:Tensor._base",
)
TrainingState, DefaultAllGather, DefaultReduceScatter = map(find, NAMES[:3])
impl_of, base_of = attrgetter("_cdata"), attrgetter("_base")

# What a `Unit` goes on to use, by the attribute that holds the owner. Some of these it only sets,
# so nothing else would notice their loss.
ATTRIBUTES = {
    "_state": (
        *("_pre_forward", "_post_forward", "_pre_backward", "_training_state"),
        *("_register_root_post_backward_final_callback", "_comm_ctx.post_forward_order"),
        *("_state_ctx.iter_forward_root", "_state_ctx.post_backward_final_callback_queued"),
        "_state_ctx.all_states",
    ),
    "_group": (
        *("_reshard_after_forward", "_init_mp_dtypes", "_training_state", "_post_forward_indices"),
        *("_all_gather_result", "_to_sharded", "is_unsharded", "reshard", "wait_for_unshard"),
        *("reduce_grads", "reshard_after_backward"),
    ),
    "_first": ("_module_info.shared_modules", "_setattr_on_modules", "all_gather_outputs"),
}


def check_torch(mesh: DeviceMesh) -> None:
    """Try it all on a stand-in, before the model is changed. This makes no collective call."""
    purpose = "sharding at stage 2 or 3"
    for path in NAMES:
        require(path, purpose)
    module = nn.Module()
    module.weight = nn.Parameter(torch.zeros(mesh.size(), device=mesh.device_type))
    try:
        shard(module, mesh, reshard=True)
        unit = Unit(module, "")
        owners = {**vars(unit), "_first": unit._params[0]}
        for owner, names in ATTRIBUTES.items():
            attrgetter(*names)(owners[owner])
    except AttributeError as error:
        raise missing(f"{_PACKAGE}'s {error.name}", purpose) from error


def shard(module: nn.Module, mesh: DeviceMesh, reshard: bool) -> None:
    for param in module.parameters():
        if not param.is_contiguous():
            param.data = param.data.contiguous()
    fully_shard(module, mesh=mesh, reshard_after_forward=reshard)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """torch compares one element at a time, so the widest integers are the fastest."""
    word = torch.int64 if first.nbytes % 8 == 0 else torch.uint8
    return torch.equal(first.view(word), second.view(word))


class Unit:
    def __init__(self, module: Any, name: str) -> None:
        self.module, self.name = module, name or "the model"
        self.caller: object = None  # the module whose call has this unit gathered
        self.error_before: BaseException | None = None  # being handled when that call began
        self._hidden = False  # the weights are gathered, and the modules hold the shards
        self._state = state = module._get_fsdp_state()
        self._group = state._fsdp_param_group
        self._params = self._group.fsdp_params if self._group else []
        state._lazy_init()  # or the first unit to run would take itself for the root
        state._pre_forward_hook_handle.remove()  # `Passes` calls these
        state._post_forward_hook_handle.remove()
        # FSDP keeps the tensors of its first gather. Made now, they can take hooks, and cannot
        # become inference tensors.
        for param in self._params:
            param.init_dtype_attrs(state._mp_policy)
            data = param._sharded_param_data
            size = dist.get_world_size()
            param.init_all_gather_outputs([data.numel()], [data.dtype], size, data.device)
            param.init_unsharded_param()
            param.free_unsharded_param()
        self.gathered: list[Tensor] = [param._unsharded_param for param in self._params]

    @property
    def real(self) -> list[Any]:
        return [param.sharded_param for param in self._params]

    @property
    def frees_after_forward(self) -> bool:
        return bool(self._group and self._group._reshard_after_forward)

    def places(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        for param in self._params:
            info = param._module_info
            modules = [info.module, *info.shared_modules]
            for place in zip(modules, [info.param_name, *info.shared_param_names], strict=True):
                yield place, param.sharded_param

    def gather_into(self, allocate: Callable[[list[int]], list[torch.UntypedStorage]]) -> None:
        """Take the memory for the gathered weights from `allocate(sizes)`, if torch allows it."""
        methods = "alloc_all_gather_outputs", "free_unsharded_param"
        if not hasattr(torch.UntypedStorage, "_swap_data_ptr_") or not all(
            hasattr(param, name) for param in self._params for name in methods
        ):
            return
        outputs = [param.all_gather_outputs[0] for param in self._params]
        storages = [output.untyped_storage() for output in outputs]

        # Autograd has saved views of these storages, so it is their contents that are exchanged.
        def fill(number: int) -> None:
            if storages[number].nbytes() < outputs[number].nbytes:
                memory = allocate([output.nbytes for output in outputs])
                for storage, new in zip(storages, memory, strict=True):
                    if not storage.nbytes():
                        storage._swap_data_ptr_(new)

        def free(number: int) -> None:
            storages[number]._swap_data_ptr_(torch.UntypedStorage(0, device="cpu"))

        for number, param in enumerate(self._params):
            for name, method in zip(methods, (fill, free), strict=True):
                setattr(param, name, functools.partial(method, number))

    def before_forward(self, args: Any, kwargs: Any) -> Any:
        if self._hidden:
            self.show(gathered=True)
        return self._state._pre_forward(self.module, args, kwargs)

    def after_forward(self, output: Any) -> Any:
        return self._state._post_forward(self.module, (), output)

    def before_backward(self, grad: Tensor) -> None:
        self._state._pre_backward(grad)

    def show(self, gathered: bool) -> None:
        """Choose what the modules hold while the weights are gathered. It moves no data."""
        self._hidden = not gathered
        if self._group and self._group.is_unsharded:
            for param, whole in zip(self._params, self.gathered, strict=True):
                param._setattr_on_modules(whole if gathered else param.sharded_param)

    def is_up_to_date(self) -> bool:
        """Whether the weights are gathered, and this rank's part of them equals its shards."""
        rank, size = dist.get_rank(), dist.get_world_size()
        return bool(self._group and self._group.is_unsharded) and all(
            _same_bits(param._sharded_param_data, param.all_gather_outputs[0].chunk(size)[rank])
            for param in self._params
            if param._sharded_param_data.numel()
        )

    def follow_freezing(self) -> None:
        for real, whole in zip(self.real, self.gathered, strict=True):
            whole.requires_grad_(real.requires_grad)
        if self._group:
            self._group._init_mp_dtypes()

    def reset(self, keep: bool) -> None:
        """Leave any pass, and put the shards back. Unless told to keep them, free the copies."""
        self.caller, self._state._training_state = None, TrainingState.IDLE
        if self._group:
            self._group._training_state = TrainingState.IDLE
            if keep:
                self.show(gathered=False)
            else:
                self._group.reshard()

    def cancel_prefetching(self) -> None:
        if self._group:
            self._group._post_forward_indices.clear()

    def put_off_reduction(self) -> None:
        """Gather now, so that the backward pass itself needs no collective for this unit."""
        self.module.unshard()
        self._group.reduce_grads = self._group.reshard_after_backward = False

    def allow_reduction(self) -> None:
        """FSDP then reduces this unit when the backward pass ends."""
        self._group.reduce_grads = self._group.reshard_after_backward = True
        self._group._training_state = TrainingState.IDLE

    # These are for the root, whose state covers all units.

    def queue_final_reduction(self) -> None:
        self._state._register_root_post_backward_final_callback()

    def fill_gaps(self) -> bool:
        """Have FSDP reduce zeros for parameters that this rank did not use, if it can."""
        if can := hasattr(self.module, "set_reduce_scatter_unused_params"):
            self.module.set_reduce_scatter_unused_params(True)
        return can

    def forget_passes(self) -> None:
        """FSDP lists each forward pass until a backward one ends, and is left midway by errors."""
        context, communication = self._state._state_ctx, self._state._comm_ctx
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        communication.post_forward_order.clear()
        for state in context.all_states:
            if group := state._fsdp_param_group:
                group._post_forward_indices.clear()
                if group._all_gather_result is not None:  # a prefetch, soon to be out of date
                    with torch.no_grad():
                        group.wait_for_unshard()
                    group._to_sharded()
