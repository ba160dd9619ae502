"""Saving and loading through torch.distributed.checkpoint, in a form that no stage shapes.

Tensors are keyed `model/NAME` and `optimizer/NAME/KEY`. The rest is in one file, `rest.pt`.
"""

from __future__ import annotations

import io
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import ds_accel
from ds_train import _checkpoint_compressed as compressed
from ds_train import _checkpoint_folder as disk
from ds_train._checkpoint_folder import CheckpointError, Manifest
from ds_train._checkpoint_ranks import on_every_rank, on_rank_0, position
from ds_train._offload import CPUAdam
from ds_train._onebit.base import CompressedOptimizer
from ds_train._sharded import reshard

_REST = "rest.pt"


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, extra: Any = None
) -> None:
    """Replace the checkpoint in `folder`. Every rank calls this, and all must see the folder.

    `extra` is rank 0's own data, such as a step number or a scheduler's state dict. If saving
    fails, every rank raises and the previous checkpoint stays good.
    """
    root, (rank, size) = Path(folder), position()
    module, names = _unwrapped(model)
    groups = _named_groups(optimizer, names)
    rest = {"groups": groups, "random": on_every_rank(_random_state), "extra": extra}
    if isinstance(optimizer, CompressedOptimizer):
        optimizer.synchronize()
        moments, rest[compressed.KEY] = compressed.split(optimizer, names)
    else:
        entries = _local(optimizer).state.items()
        moments = {f"optimizer/{names[p]}/{k}": v for p, state in entries for k, v in state.items()}
    packed = on_rank_0(lambda: _pack(rest))
    data = on_rank_0(lambda: disk.start(root))

    tensors = {f"model/{name}": value for name, value in module.state_dict().items()}
    if rank:  # buffers may differ between ranks, and rank 0's are the ones that count
        for name, _ in module.named_buffers(remove_duplicate=False):
            tensors.pop(f"model/{name}", None)
    tensors.update(moments)
    try:
        on_every_rank(lambda: _check_visible(data))
        _through_dcp(dcp.save, tensors, data)
        on_rank_0(lambda: disk.write_durably(data / _REST, packed))
        files = on_rank_0(lambda: sorted(path.name for path in data.iterdir()))
        shares = on_every_rank(lambda: {f: disk.checksum(data / f) for f in files[rank::size]})
    except CheckpointError as error:
        on_rank_0(lambda: disk.discard(data))
        raise CheckpointError(f"nothing was saved in {root}: {error}") from error
    checksums = {name: checksum for share in shares for name, checksum in share.items()}
    on_rank_0(lambda: disk.commit(root, Manifest(data, checksums)))
    on_rank_0(lambda: disk.remove_all_but(root, data))


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load a checkpoint from any stage and world size, and return its `extra`.

    Without an optimizer, only the model is loaded. A checkpoint that is damaged or does not fit
    raises `CheckpointError` before anything changes.
    """
    root, (rank, size) = Path(folder), position()
    module, names = _unwrapped(model)
    manifest = on_every_rank(lambda: disk.read_manifest(root))[0]
    on_every_rank(lambda: disk.verify(manifest, sorted(manifest.checksums)[rank::size]))
    saved = dcp.FileSystemReader(manifest.data).read_metadata().state_dict_metadata
    rest = torch.load(manifest.data / _REST, map_location="cpu", weights_only=True)
    weights = {f"model/{name}": value for name, value in module.state_dict().items()}
    _check_model_fits(weights, saved)
    if optimizer is not None:
        _check_groups_fit(_named_groups(optimizer, names), rest["groups"])
        _check_kind(optimizer, rest)
    if isinstance(optimizer, CompressedOptimizer):
        moments = compressed.empty_tensors(saved, rank)
    else:
        state = {} if optimizer is None else _empty_state(_local(optimizer), names, saved)
        moments = {f"optimizer/{names[p]}/{key}": t for p in state for key, t in state[p].items()}

    _through_dcp(dcp.load, everything := weights | moments, manifest.data)
    module.load_state_dict({key.removeprefix("model/"): everything[key] for key in weights})
    if isinstance(optimizer, CompressedOptimizer):
        compressed.restore(optimizer, names, {key: everything[key] for key in moments}, rest)
    elif optimizer is not None:
        _local(optimizer).state.update(state)
        for group, theirs in zip(optimizer.param_groups, rest["groups"], strict=True):
            group.update({key: value for key, value in theirs.items() if key != "params"})
    if optimizer is not None and len(rest["random"]) == size:
        _set_random_state(rest["random"][rank])
    return rest["extra"]


def _unwrapped(model: nn.Module) -> tuple[nn.Module, dict[Tensor, str]]:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    module = model.module if isinstance(model, DistributedDataParallel) else model
    reshard(module)
    return module, {param: name for name, param in module.named_parameters()}


def _local(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "optim", optimizer)  # at stage 1, the part that this rank steps


def _named_groups(optimizer: Optimizer, names: dict[Tensor, str]) -> list[dict[str, Any]]:
    if any(param not in names for group in optimizer.param_groups for param in group["params"]):
        raise CheckpointError("the optimizer has a parameter that is not the model's")
    if not isinstance(_local(optimizer), torch.optim.Adam | CompressedOptimizer):
        raise CheckpointError(f"checkpoints hold Adam's state, not {type(optimizer).__name__}'s")
    return [{**g, "params": [names[p] for p in g["params"]]} for g in optimizer.param_groups]


def _check_model_fits(weights: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in sorted({key for key in saved if key.startswith("model/")} ^ weights.keys()):
        lacking = "checkpoint" if key in weights else "model"
        raise CheckpointError(f"the {lacking} has no {key.removeprefix('model/')}")
    for key, value in weights.items():
        if isinstance(value, Tensor) and value.shape != saved[key].size:
            raise CheckpointError(
                f"{key.removeprefix('model/')} has shape {tuple(saved[key].size)} in the "
                f"checkpoint, but {tuple(value.shape)} in the model"
            )


def _check_groups_fit(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    if [set(group["params"]) for group in ours] != [set(group["params"]) for group in theirs]:
        raise CheckpointError(
            "the checkpoint's optimizer has other parameter groups; "
            "leave out the optimizer to load the weights alone"
        )


def _check_kind(optimizer: Optimizer, rest: dict[str, Any]) -> None:
    ours = getattr(optimizer, "_KIND", "Adam")
    theirs = rest.get(compressed.KEY, {}).get("kind", "Adam")
    if ours != theirs:
        raise CheckpointError(
            f"the checkpoint has the state of {theirs}, not of {ours}; "
            "leave out the optimizer to load the weights alone"
        )


def _empty_state(
    optimizer: Optimizer, names: dict[Tensor, str], saved: dict[str, Any]
) -> dict[Tensor, dict[str, Tensor]]:
    """Tensors to load into. The old state goes first, so that memory never holds both."""
    optimizer.state.clear()
    owned = {names[param]: param for group in optimizer.param_groups for param in group["params"]}
    state: dict[Tensor, dict[str, Tensor]] = {}
    for path, entry in saved.items():
        name, _, key = path.removeprefix("optimizer/").rpartition("/")
        if path.startswith("optimizer/") and name in owned:
            param, dtype = owned[name], entry.properties.dtype
            home = "cpu" if isinstance(optimizer, CPUAdam) else param.device
            state.setdefault(param, {})[key] = (
                torch.zeros((), dtype=dtype, device=home)
                if key == "step"
                else torch.zeros_like(param, dtype=dtype, device=home)
            )
    return state


def _random_state() -> dict[str, Tensor]:
    accelerator = ds_accel.get_accelerator()
    return {"cpu": torch.get_rng_state(), accelerator.name: accelerator.get_rng_state()}


def _set_random_state(states: dict[str, Tensor]) -> None:
    accelerator = ds_accel.get_accelerator()
    torch.set_rng_state(states["cpu"])
    if accelerator.name in states:
        accelerator.set_rng_state(states[accelerator.name])


def _pack(rest: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(rest, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise CheckpointError(
            "extra and the optimizer's groups may hold only tensors, plain numbers, text, and "
            "lists or dicts of them"
        ) from None
    return file.getvalue()


def _check_visible(data: Path) -> None:
    if not data.is_dir():
        raise CheckpointError(f"rank {position()[0]} cannot see {data}; use a shared file system")


def _through_dcp(function: Callable[..., object], tensors: dict[str, Any], data: Path) -> None:
    kind = dcp.DefaultSavePlanner if function is dcp.save else dcp.DefaultLoadPlanner
    # Either flattening would load what is not a tensor into a copy of our dict.
    planner = kind(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            function(tensors, checkpoint_id=data, planner=planner)
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise CheckpointError(f"rank {rank} could not read or write its part: {cause}") from error
