"""`prepare`: a model and an optimizer for the ordinary loop, on torch's engines."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ds_accel
from ds_accel import DsAccelError
from ds_accel.distributed import ensure_process_group, require_agreement
from ds_train import _hooks, _internals, _names, _pretrained, _trainers
from ds_train._optimizers import Recipe
from ds_train._process_group import local
from ds_train._zero import buffer_sync, casting, meta_init, placement, sharding_units
from ds_train._zero.replicated import Replicated
from ds_train._zero.weights import Weights

# Not a mark on the model, which would pass to its copies.
_prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def prepare(
    model: nn.Module,
    stage: int = 0,
    dtype: torch.dtype | None = None,
    offload: bool = False,
    *,
    params: Iterable[Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    init: meta_init.Initializer | None = None,
    units: Iterable[nn.Module] | None = None,
    cast_inputs: bool = True,
    find_unused_parameters: bool = True,
    fast_bf16: bool = True,
    fast_fp32: bool = True,
    **optimizer_options: Any,
) -> tuple[Any, Any]:
    """Put `model` on the selected accelerator at a ZeRO `stage`, and make its optimizer.

    Stage 1 shards the optimizer's state across ranks, 2 also the gradients, and 3 also the
    weights. Every rank must make the same call, and all start from rank 0's weights, or from the
    safetensors in `weights`: a file, a folder or a hub name. The model is changed in place.

    `optimizer` is a class or `factory(groups, **options)`, by default `FusedAdamW`, and takes the
    other keywords. `params` takes parameters or groups, as an optimizer does. `init` initialises
    one module of a model built on the meta device. `units` are the modules that stages 2 and 3
    gather as one. A layer casts its float inputs to its dtype, unless `cast_inputs` is False.
    """
    _check(model, stage, dtype, offload)
    _internals.check_torch(stage)
    accelerator = ds_accel.get_accelerator()
    accelerator.check_model(model)
    if not isinstance(cast_inputs, bool):
        raise ValueError(f"cast_inputs must be True or False, not {cast_inputs!r}")
    if weights is None:
        meta_init.check_initializable(model, init)
    elif not isinstance(weights, str | os.PathLike):
        raise TypeError(f"weights must be a path or a hub name, not {type(weights).__name__}")
    if stage < 2 and units is not None:
        raise ValueError(f"units= is for stages 2 and 3, not stage {stage}")
    units = sharding_units.choose_units(model, units, dtype) if stage >= 2 else []
    dtypes = {dtype} if dtype else {param.dtype for param in model.parameters()}
    groups = _named_groups(model, params)
    recipe = Recipe(optimizer, optimizer_options, offload)
    recipe.check(_resolved(model, groups), stage, torch.bfloat16 in dtypes)
    if dtype is not None and dtype not in accelerator.supported_dtypes():
        raise ValueError(f"{accelerator.name} does not support {dtype}")

    ensure_process_group()
    require_agreement([f"stage {stage}", f"dtype {dtype}", *_describe(model, units, weights)])
    device = accelerator.device()
    if stage >= 2:
        from ds_train._internals import fsdp
        from ds_train._zero.sharded import setup

        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        fsdp.check_torch(mesh)
    sources = None
    if weights is not None:
        stored = local(lambda: Weights(model, weights), ValueError)
        stored.complete_model(init)
        sources = stored.sources
    # Never off, since another model in this process may rely on them.
    if fast_bf16 and torch.bfloat16 in dtypes:
        accelerator.fast_bf16()
    if fast_fp32 and torch.bfloat16 not in dtypes:
        accelerator.fast_fp32()

    def shard(unit: nn.Module) -> None:
        # The root is needed again at once for backward, so freeing it would gain nothing.
        fsdp.shard(unit, mesh, reshard=stage == 3 and unit is not model)
        if not accelerator.supports_reduce_avg():
            unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]

    exact = casting.exact_buffers(model) if dtype and cast_inputs else set()
    placement.place(model, device, dtype, init, set(units), shard, sources, exact)
    _prepared.add(model)
    _pretrained.refuse_wrong_merges(_names.unwrap(model), is_sharded=stage >= 2)
    casting.cast_inputs(model, dtype, cast_inputs)
    built = recipe.build(_resolved(model, groups), stage, device)
    if stage >= 2:
        setup.connect(model, built, device, find_unused_parameters)
    else:
        model = Replicated(model, find_unused_parameters)
        model.connect(built)
    _hooks.before_update(built, _refusing_idle_parameters(model, built))
    _trainers.guard(model)
    return model, built


def _refusing_idle_parameters(model: nn.Module, optimizer: Any) -> Callable[[], None]:
    """Those that `params=` left out on purpose may be another optimizer's."""
    module, owner = weakref.ref(_names.unwrap(model)), weakref.ref(optimizer)
    known = {id(param) for param in model.parameters() if param.requires_grad}
    trained = _hooks.trained[_names.unwrap(model)] = set()

    def check() -> None:
        named = list((module() or nn.Module()).named_parameters())
        trained.update(name for name, param in named if param.requires_grad)
        if late := [(name, p) for name, p in named if id(p) not in known and p.grad is not None]:
            held = {
                id(p) for group in getattr(owner(), "param_groups", ()) for p in group["params"]
            }
            for name in (name for name, param in late if id(param) not in held):
                raise DsAccelError(
                    f"{name} has a gradient, but was frozen or absent at prepare(), so the "
                    "optimizer lacks it; leave it trainable for prepare(), and freeze it afterwards"
                )

    return check


def is_prepared(model: nn.Module) -> bool:
    return any(module in _prepared for module in model.modules())


def _describe(model: nn.Module, units: list[nn.Module], weights: object) -> list[str]:
    """What ranks must have in common."""
    return [
        "its own weights" if weights is None else "stored weights",
        *(f"{name} of shape {tuple(p.shape)}" for name, p in model.named_parameters()),
        *(f"{name} frozen" for name, p in model.named_parameters() if not p.requires_grad),
        *(f"the unit {name}" for name, module in model.named_modules() if module in units),
        *buffer_sync.describe(buffer_sync.persistent(model)),
    ]


def _check(model: nn.Module, stage: int, dtype: torch.dtype | None, offload: bool) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if type(stage) is not int or not 0 <= stage <= 3:
        raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}")
    if not isinstance(offload, bool):
        raise ValueError(f"offload must be True or False, not {offload!r}")
    if is_prepared(model) or any(isinstance(m, DistributedDataParallel) for m in model.modules()):
        raise ValueError("the model is already prepared or wrapped; pass the plain model, once")
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("the model has no trainable parameters")
    for wanted in [dtype] if dtype else {p.dtype for p in model.parameters() if p.requires_grad}:
        if wanted == torch.float16:
            raise ValueError("fp16 training needs loss scaling; use dtype=torch.bfloat16 instead")
        if wanted not in (torch.float32, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float32 or torch.bfloat16, not {wanted!r}")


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


def _resolved(model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    params = dict(model.named_parameters())
    return [{**group, "params": [params[name] for name in group["params"]]} for group in groups]
