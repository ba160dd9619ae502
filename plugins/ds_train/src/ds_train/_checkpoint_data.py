"""A checkpoint's data folder: tensors in torch.distributed.checkpoint, the rest in one file."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import ds_accel
from ds_train._checkpoint_folder import REST, CheckpointError
from ds_train._names import plain


def pack(rest: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(rest, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise CheckpointError(
            "extra and the optimizer's groups may hold only tensors, numbers, text, and "
            "lists or dicts of them"
        ) from None
    return file.getvalue()


def write(tensors: dict[str, Any], data: Path) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    accelerator = ds_accel.get_accelerator()
    if accelerator.supports_async_host_copies() and not accelerator.is_synchronized_device():
        writer = dcp.FileSystemWriter(data)
    else:
        writer = dcp.FileSystemWriter(data, per_thread_copy_ahead=0)  # so that copies block
    with _through_dcp():
        dcp.save(tensors, storage_writer=writer, planner=planner)


class Stored:
    """`entries` describes each tensor. Its keys have no wrappers' names, though a file's may."""

    def __init__(self, data: Path) -> None:
        reader: Any = dcp.FileSystemReader(data)
        reader.read_metadata = functools.cache(reader.read_metadata)  # an export reads many times
        self._reader, listed = reader, reader.read_metadata().state_dict_metadata
        self._keys = {"/".join(map(plain, key.split("/"))): key for key in listed}
        self.entries: dict[str, Any] = {key: listed[old] for key, old in self._keys.items()}
        self.rest = torch.load(data / REST, map_location="cpu", weights_only=True)

    def read(self, targets: dict[str, Any], alone: bool = False) -> dict[str, Any]:
        """Tensors are filled in place, and other values are replaced in the result."""
        loaded = {self._keys[key]: target for key, target in targets.items()}
        # Either flattening would load what is not a tensor into a copy of our dict.
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with _through_dcp():
            dcp.load(loaded, storage_reader=self._reader, planner=planner, no_dist=alone)
        return {key: loaded[self._keys[key]] for key in targets}


def empty(entry: Any, device: torch.device | str) -> torch.Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)


@contextlib.contextmanager
def _through_dcp() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise CheckpointError(f"rank {rank} could not read or write its part: {cause}") from error
