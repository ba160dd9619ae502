"""A checkpoint's data folder: tensors in torch.distributed.checkpoint, the rest in one file."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import io
import pickle
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.api import CheckpointException

import ds_accel
from ds_train import _pickles
from ds_train._checkpoint.folder import REST, CheckpointError
from ds_train._names import plain
from ds_train._process_group import position

_ONLY_PLAIN = "may hold only tensors, numbers, text, and lists or dicts of them"
_IN_METADATA: dict[str, Any] = {
    **{
        f"{kind.__module__}.{kind.__name__}": kind
        for kind in (*vars(metadata).values(), *vars(filesystem).values())
        if isinstance(kind, type) and kind.__module__.startswith(dcp.__name__)
        if dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
    },
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "torch.Size": torch.Size,
    "torch.serialization._get_layout": {str(torch.strided): torch.strided}.get,
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), PurePosixPath),
}


def pack(rest: Any, what: str = "extra and the optimizer's groups") -> bytes:
    file = io.BytesIO()
    try:
        torch.save(rest, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise CheckpointError(f"{what} {_ONLY_PLAIN}") from None
    return file.getvalue()


def check_readable(entries: dict[str, Any]) -> None:
    """Loading runs no code, so it could not rebuild other objects."""
    for key, value in entries.items():
        if not isinstance(value, torch.Tensor):
            pack(value, key)


def write(tensors: dict[str, Any], data: Path) -> None:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    accelerator = ds_accel.get_accelerator()
    if accelerator.supports_async_host_copies() and not accelerator.is_synchronized_device():
        writer = dcp.FileSystemWriter(data)
    else:
        writer = dcp.FileSystemWriter(data, per_thread_copy_ahead=0)  # so that copies block
    with _through_dcp():
        dcp.save(tensors, storage_writer=writer, planner=planner, no_dist=position()[1] == 1)


class _Reader(dcp.FileSystemReader):
    """torch's own would unpickle the metadata freely, and anew for every read."""

    def __init__(self, data: Path, files: Collection[str]) -> None:
        super().__init__(data)
        try:
            self._metadata = _pickles.load(data / ".metadata", _IN_METADATA)
            if any(
                part.relative_path not in files for part in self._metadata.storage_data.values()
            ):
                raise ValueError("it names a file that the checkpoint does not list")
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise CheckpointError(f"{data / '.metadata'} is not a checkpoint's: {error}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        try:
            self.state_dict[key] = torch.load(value, weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{key} is an object that only running code could rebuild; if you trust the "
                "checkpoint, name its class in torch.serialization.safe_globals"
            ) from None


class Stored:
    """`entries` describes each tensor. Its keys have no wrappers' names, though a file's may."""

    def __init__(self, data: Path, files: Collection[str]) -> None:
        self._reader = _Reader(data, files)
        listed = self._reader.read_metadata().state_dict_metadata
        self._keys = {"/".join(map(plain, key.split("/"))): key for key in listed}
        self.entries: dict[str, Any] = {key: listed[old] for key, old in self._keys.items()}
        try:
            self.rest = torch.load(data / REST, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # whose message advises running the file's code
            raise CheckpointError(f"{data / REST} {_ONLY_PLAIN}") from None

    def read(self, targets: dict[str, Any], alone: bool = False) -> dict[str, Any]:
        """Tensors are filled in place, and other values are replaced in the result."""
        loaded = {self._keys[key]: target for key, target in targets.items()}
        # Either flattening would load what is not a tensor into a copy of our dict.
        planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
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
        # torch.save hides the system's reason behind an error of its own.
        cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
        said = "a tensor is damaged" if isinstance(cause, pickle.UnpicklingError) else cause
        raise CheckpointError(f"rank {rank} could not read or write its part: {said}") from error
