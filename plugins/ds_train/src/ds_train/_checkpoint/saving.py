"""Saving and loading, in a form that no stage, world size or wrapper shapes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

import ds_accel
from ds_accel.tensors import local_shard
from ds_train import _files, _hooks, _names, _process_group
from ds_train._checkpoint import data
from ds_train._checkpoint import extra as extras
from ds_train._checkpoint import folder as disk
from ds_train._checkpoint.folder import CheckpointError, Manifest
from ds_train._checkpoint.optimizer_state import entries_of
from ds_train._export.layout import for_later
from ds_train._process_group import position
from ds_train._zero import sharded

on_every_rank = functools.partial(_process_group.on_every_rank, failure=CheckpointError)
on_rank_0 = functools.partial(_process_group.on_rank_0, failure=CheckpointError)
local = functools.partial(_process_group.local, failure=CheckpointError)

LEFT_OUT = "left_out"  # the checksum of each frozen weight that was not saved


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any = None,
    *,
    exclude_frozen: bool = False,
) -> None:
    """Replace the checkpoint in `folder`. Every rank calls this, and all must see the folder.

    `extra` is rank 0's own data, such as a step number or a scheduler's state dict, and may hold
    sharded tensors. `exclude_frozen` leaves out frozen weights that the optimizer does not have.
    Without an optimizer it saves the weights alone. If saving fails, every rank raises and the
    previous checkpoint stays good.
    """
    root, module = local(lambda: (Path(folder), _settled(model)))
    names = _names.parameter_names(module)
    entries = None if optimizer is None else local(lambda: entries_of(optimizer, names))
    _hooks.synchronize_weights(module)
    weights = local(lambda: _weights(module))
    left_out = _frozen(weights, optimizer) if exclude_frozen else []
    tensors, rest = local(entries.split) if entries else ({}, {"groups": []})
    rest["extra"], rest[extras.KEY], shards = local(lambda: extras.split(extra))
    if len(set(on_every_rank(lambda: repr((rest[extras.KEY], left_out))))) > 1:
        raise CheckpointError("every rank must give the same sharded extras and exclude_frozen")
    rest.update({"random": on_every_rank(_random_state), LEFT_OUT: _checksums(weights, left_out)})
    packed = local(lambda: b"" if position()[0] else _pack(rest, module))

    for name, value in weights.items():
        # Buffers may differ between ranks, and rank 0's are the ones that count.
        is_ours = position()[0] == 0 or isinstance(value, nn.Parameter | DTensor)
        if is_ours and name not in rest[LEFT_OUT]:
            tensors[f"model/{name}"] = value.detach() if isinstance(value, Tensor) else value
    local(lambda: data.check_readable(tensors))
    with contextlib.ExitStack() as stack:
        on_rank_0(lambda: stack.enter_context(disk.lock_for_saving(root)))
        _write(root, tensors | shards, packed)


def _pack(rest: dict[str, Any], module: nn.Module) -> bytes:
    return data.pack({**rest, "export": for_later(module)})


def _write(root: Path, tensors: dict[str, Any], packed: bytes) -> None:
    folder, (rank, size) = on_rank_0(lambda: disk.start(root)), position()
    try:
        on_every_rank(lambda: _check_visible(folder))
        data.write(tensors, folder)
        on_rank_0(lambda: _files.write_durably(folder / disk.REST, packed))
        files = on_rank_0(lambda: sorted(path.name for path in folder.iterdir()))
        shares = on_every_rank(lambda: {f: disk.checksum(folder / f) for f in files[rank::size]})
        checksums = {name: checksum for share in shares for name, checksum in share.items()}
        on_rank_0(lambda: disk.commit(root, Manifest(folder, checksums)))
    except CheckpointError as error:
        on_rank_0(lambda: disk.discard(folder))
        raise CheckpointError(f"nothing was saved in {root}: {error}") from error


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load a checkpoint from any stage and world size, and return its `extra`.

    Without an optimizer, only the model is loaded. A checkpoint that is damaged or does not fit
    raises `CheckpointError` before anything changes.
    """
    root, module = local(lambda: (Path(folder), _settled(model)))
    with opened(root) as stored:
        rest, left_out = stored.rest, stored.rest.get(LEFT_OUT, {})
        state = local(module.state_dict)
        keys = {f"model/{_names.plain(k)}": k for k in state if _names.plain(k) not in left_out}
        weights = {key: state[own] for key, own in keys.items()}
        local(lambda: check_model_fits(weights, stored.entries))
        _check_frozen_weights(local(lambda: _weights(module)), left_out)
        targets = local(lambda: extras.empty_tensors(stored, next(module.parameters(), None)))
        if optimizer is not None:
            entries = local(lambda: entries_of(optimizer, _names.parameter_names(module)))
            local(lambda: entries.check_fits(stored))
        loaded = stored.read(weights | targets)
        if optimizer is not None:
            moments = local(lambda: entries.read(stored))
    state.update({own: loaded[key] for key, own in keys.items()})
    local(lambda: module.load_state_dict(state))
    if optimizer is not None:
        local(lambda: entries.restore(moments, rest))
        if len(rest["random"]) == position()[1]:
            local(lambda: _set_random_state(rest["random"][position()[0]]))
    return extras.joined(rest, loaded)


@contextlib.contextmanager
def opened(root: Path, tensors: bool = True) -> Iterator[data.Stored]:
    """A checkpoint that no save replaces meanwhile. It is verified, `tensors` too if asked."""
    rank, size = position()
    with contextlib.ExitStack() as stack:
        on_rank_0(lambda: stack.enter_context(disk.lock_for_loading(root)))
        manifest = on_every_rank(lambda: disk.read_manifest(root))[0]
        files = sorted(manifest.checksums) if tensors else [".metadata", disk.REST]
        on_every_rank(lambda: disk.verify(manifest, files[rank::size]))
        yield local(lambda: data.Stored(manifest.data, manifest.checksums))


def check_model_fits(weights: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in sorted({key for key in saved if key.startswith("model/")} ^ weights.keys()):
        lacking = "checkpoint" if key in weights else "model"
        raise CheckpointError(f"the {lacking} has no {key.removeprefix('model/')}")
    for key, value in weights.items():
        if isinstance(value, Tensor) and not hasattr(saved[key], "size"):
            raise CheckpointError(f"{key.removeprefix('model/')} is no tensor in the checkpoint")
        if isinstance(value, Tensor) and value.shape != saved[key].size:
            raise CheckpointError(
                f"{key.removeprefix('model/')} has shape {tuple(saved[key].size)} in the "
                f"checkpoint, but {tuple(value.shape)} in the model"
            )


def _settled(model: nn.Module) -> nn.Module:
    module = _names.unwrap(model)
    sharded.settle(module)
    for name, param in module.named_parameters():
        if param.is_meta:
            raise CheckpointError(f"{name} is on the meta device; prepare() the model first")
    return module


def _weights(module: nn.Module) -> dict[str, Any]:
    return {_names.plain(key): value for key, value in module.state_dict(keep_vars=True).items()}


def _frozen(weights: dict[str, Any], optimizer: Optimizer | None) -> list[str]:
    """One that the optimizer has may have been trained before it was frozen."""
    groups = [] if optimizer is None else optimizer.param_groups
    held = {param for group in groups for param in group["params"]}
    return [
        name
        for name, value in weights.items()
        if isinstance(value, nn.Parameter) and not value.requires_grad and value not in held
    ]


def _checksums(weights: dict[str, Any], names: Collection[str]) -> dict[str, int]:
    """Sums of bit patterns in bf16, which neither sharding nor a change of dtype alters."""

    def own_share(weight: Any) -> int:
        if not isinstance(weight, DTensor) and position()[0]:
            return 0
        values = local_shard(weight).detach().flatten()
        return sum(int(part.bfloat16().view(torch.int16).sum()) for part in values.split(2**20))

    shares = on_every_rank(lambda: [own_share(weights[name]) for name in names])
    return dict(zip(names, map(sum, zip(*shares, strict=True)), strict=True))


def _check_frozen_weights(weights: dict[str, Any], left_out: dict[str, int]) -> None:
    for name in left_out.keys() - weights.keys():
        raise CheckpointError(f"the model has no {name}")
    for name, checksum in _checksums(weights, left_out).items():
        if checksum != left_out[name]:
            raise CheckpointError(
                f"the checkpoint leaves out frozen weights, and the model has another {name}; "
                "load the same pretrained weights first"
            )


def _random_state() -> dict[str, Tensor]:
    accelerator = ds_accel.get_accelerator()
    return {"cpu": torch.get_rng_state(), accelerator.name: accelerator.get_rng_state()}


def _set_random_state(states: dict[str, Tensor]) -> None:
    accelerator = ds_accel.get_accelerator()
    torch.set_rng_state(states["cpu"])
    if accelerator.name in states:
        accelerator.set_rng_state(states[accelerator.name])


def _check_visible(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"rank {position()[0]} cannot see {folder}; use a shared file system")
