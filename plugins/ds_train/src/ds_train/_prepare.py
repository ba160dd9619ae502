"""`prepare`: a model and an optimizer for the ordinary loop, on torch's engines."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ds_accel
from ds_accel.distributed import ensure_process_group
from ds_accel.optim import FusedAdam, FusedAdamW
from ds_train import _placement, _units
from ds_train._offload import CPUAdam
from ds_train._process_group import require_agreement

_PREPARED = "_ds_train_stage"


def prepare(
    model: nn.Module,
    stage: int = 0,
    dtype: torch.dtype | None = None,
    offload: bool = False,
    *,
    params: Iterable[Any] | None = None,
    init: _placement.Initializer | None = None,
    units: Iterable[nn.Module] | None = None,
    find_unused_parameters: bool = True,
    fast_bf16: bool = True,
    fast_fp32: bool = True,
    **optimizer_options: Any,
) -> tuple[Any, Any]:
    """Put `model` on the selected accelerator at a ZeRO `stage`, and make its AdamW.

    Stage 1 shards the optimizer's state across ranks, 2 also the gradients, and 3 also the
    weights. Every rank must make the same call, and all start from rank 0's weights. The model is
    changed in place. `params` takes parameters or groups, as an optimizer does; other keywords go
    to `FusedAdamW`. `init` initialises one module of a model built on the meta device. `units`
    are the modules that stages 2 and 3 gather as one.
    """
    _check(model, stage, dtype, offload)
    _placement.check_initializable(model, init)
    groups = _named_groups(model, params)
    make = _optimizer_factory(offload, optimizer_options, groups)
    if stage < 2 and units is not None:
        raise ValueError(f"units= is for stages 2 and 3, not stage {stage}")
    units = _units.choose_units(model, units, dtype == torch.bfloat16) if stage >= 2 else []

    accelerator = ds_accel.get_accelerator()
    if dtype is not None and dtype not in accelerator.supported_dtypes():
        raise ValueError(f"{accelerator.name} does not support {dtype}")
    ensure_process_group()
    device = accelerator.device()
    shapes = [f"{name} of shape {tuple(p.shape)}" for name, p in model.named_parameters()]
    require_agreement([f"stage {stage}", f"dtype {dtype}", *shapes])
    if torch.bfloat16 in ({dtype} if dtype else {param.dtype for param in model.parameters()}):
        accelerator.fast_bf16(fast_bf16)
    else:
        accelerator.fast_fp32(fast_fp32)

    if stage >= 2:
        from ds_train import _sharded

        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    _placement.place(
        model,
        device,
        dtype,
        init,
        set(units),
        # The root is needed again at once for backward, so freeing it would gain nothing.
        lambda unit: _sharded.shard(unit, mesh, reshard=stage == 3 and unit is not model),
    )
    setattr(model, _PREPARED, stage)
    if dtype is not None:
        _placement.cast_inputs(model, dtype)

    groups = [{**g, "params": list(map(model.get_parameter, g["params"]))} for g in groups]
    optimizer: torch.optim.Optimizer
    if stage >= 2:
        optimizer = make(groups)
        _sharded.connect(model, optimizer, find_unused_parameters)
        return model, optimizer
    replicated = DistributedDataParallel(
        model,
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=find_unused_parameters,
    )
    if stage == 0:
        optimizer = make(groups)
    else:
        from ds_train._partitioned import PartitionedAdam

        optimizer = PartitionedAdam(groups, make, device)
    _refuse_thawing(model, optimizer)
    return replicated, optimizer


def _refuse_thawing(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """DDP averages only what was trainable at the start, so anything else would drift apart."""
    frozen = {name: param for name, param in model.named_parameters() if not param.requires_grad}

    def check(*_: object) -> None:
        for name, param in frozen.items():
            if param.requires_grad:
                raise ds_accel.DsAccelError(
                    f"{name} was frozen at prepare(), so stages 0 and 1 cannot train it; "
                    "freeze it after prepare() instead"
                )

    if frozen and dist.get_world_size() > 1:
        optimizer.register_step_pre_hook(check)


def _check(model: nn.Module, stage: int, dtype: torch.dtype | None, offload: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if type(stage) is not int or not 0 <= stage <= 3:
        raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}")
    if not isinstance(offload, bool):
        raise ValueError(f"offload must be True or False, not {offload!r}")
    if any(
        hasattr(m, _PREPARED) or isinstance(m, DistributedDataParallel) for m in model.modules()
    ):
        raise ValueError("the model is already prepared or wrapped; pass the plain model, once")
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no trainable parameters")
    for wanted in [dtype] if dtype else {p.dtype for p in model.parameters() if p.requires_grad}:
        if wanted == torch.float16:
            raise ValueError("fp16 training needs loss scaling; use dtype=torch.bfloat16 instead")
        if wanted not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float32 or torch.bfloat16, not {wanted!r}")
    for name, param in model.named_parameters():
        if stage >= 2 and param.ndim == 0:
            raise ValueError(f"stage {stage} cannot shard the scalar {name}; give it shape (1,)")


def _named_groups(model: nn.Module, params: Iterable[Any] | None) -> list[dict[str, Any]]:
    """Groups that hold names, since sharding replaces the parameters themselves."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    entries: list[Any] = (
        [p for p in model.parameters() if p.requires_grad] if params is None else list(params)
    )
    if not entries:
        raise ValueError("params is empty")
    groups = []
    for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
        members = (
            [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        )
        if not all(isinstance(member, Tensor) and member in names for member in members):
            raise ValueError("params holds something that is not a parameter of the model")
        groups.append({**group, "params": [names[member] for member in members]})
    listed = [name for group in groups for name in group["params"]]
    if len(set(listed)) < len(listed):
        raise ValueError(f"params lists {max(listed, key=listed.count)} more than once")
    return groups


def _optimizer_factory(
    offload: bool, options: dict[str, Any], groups: list[dict[str, Any]]
) -> Callable[[list[dict[str, Any]]], FusedAdam]:
    adamw = {"weight_decay": 1e-2, "decoupled_weight_decay": True, **options}
    plain = FusedAdam if "decoupled_weight_decay" in options else FusedAdamW

    def make(groups: list[dict[str, Any]]) -> FusedAdam:
        return CPUAdam(groups, **adamw) if offload else plain(groups, **options)

    make([{**group, "params": []} for group in groups])  # bad options raise with the model intact
    return make
