"""A checkpoint on disk: a manifest that names one complete data folder.

A save fills a new data folder and then replaces the manifest in one rename, so whatever goes
wrong, the manifest names data that is whole.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from ds_accel import DsAccelError
from ds_train._files import locked, sync, write_durably

FORMAT = 2  # the first was the same, but for 8-bit optimizer state
MANIFEST = "checkpoint.json"
REST = "rest.pt"

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_DATA_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|rest\.pt|checkpoint\.json")
_PATIENCE = 300  # seconds to wait for another save or load; less than process groups wait for us


class CheckpointError(DsAccelError):
    """A checkpoint could not be saved, or is missing, damaged or for another model."""


class Manifest(NamedTuple):
    data: Path
    checksums: dict[str, str]


def lock_for_saving(folder: Path) -> AbstractContextManager[None]:
    folder.mkdir(parents=True, exist_ok=True)
    return locked(folder, True, _PATIENCE)


def lock_for_loading(folder: Path) -> AbstractContextManager[None]:
    if not folder.is_dir():
        raise CheckpointError(f"there is no checkpoint in {folder}")
    return locked(folder, False, _PATIENCE)


def current_data(folder: Path) -> Path | None:
    """The data that a save would replace. Raises if the manifest is not one to overwrite."""
    if not os.path.lexists(folder / MANIFEST):
        return None
    try:
        return read_manifest(folder).data
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder / MANIFEST} is not ours to overwrite; move it, or save elsewhere ({error})"
        ) from None


def start(folder: Path) -> Path:
    """A new data folder. Those that failed saves left are removed first, to free their space."""
    current = current_data(folder)
    for path in folder.iterdir():
        if path != current and path.name == _signed(path.name[5:13]):
            discard(path)
    data = folder / _signed(secrets.token_hex(4))
    data.mkdir()
    return data


def _signed(token: str) -> str:
    """A name that ends in its own checksum, so that no folder of the user's is taken for ours."""
    return f"data-{token}{zlib.crc32(os.fsencode(f'ds-accel {token}')):08x}"


def commit(folder: Path, manifest: Manifest) -> None:
    previous = current_data(folder)
    content = {"format": FORMAT, "data": manifest.data.name, "files": manifest.checksums}
    draft = manifest.data / MANIFEST
    write_durably(draft, json.dumps(content, indent=1).encode())
    sync(manifest.data)
    sync(folder)
    draft.replace(folder / MANIFEST)
    with contextlib.suppress(OSError):  # the save has happened, so the rest must not report failure
        sync(folder)
        if previous:
            discard(previous)


def discard(data: Path) -> None:
    """Remove what a save writes. Anything else that lies there stays, and with it the folder."""
    with contextlib.suppress(OSError):
        if not data.is_symlink():
            for path in data.iterdir():
                if _DATA_FILE.fullmatch(path.name):
                    path.unlink()
            data.rmdir()


def remove_checkpoint(folder: Path) -> None:
    """As with `discard`, other files stay."""
    with contextlib.suppress(CheckpointError, OSError):
        data = read_manifest(folder).data
        (folder / MANIFEST).unlink()
        discard(data)
        folder.rmdir()


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] not in (1, FORMAT):
            raise CheckpointError(
                f"{folder} has format {content['format']}, and this release reads formats "
                f"1 and {FORMAT}; upgrade ds-accel-train"
            )
        if not _DATA_FOLDER.fullmatch(content["data"]) or ".metadata" not in content["files"]:
            raise ValueError("it names no data")
        if not all(map(_DATA_FILE.fullmatch, content["files"])):
            raise ValueError("it names a file that no checkpoint has")
        return Manifest(folder / content["data"], dict(content["files"]))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"there is no checkpoint in {folder}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{folder / MANIFEST} is damaged: {error!r}") from None


def verify(manifest: Manifest, names: Iterable[str]) -> None:
    for name in names:
        path = manifest.data / name
        if not path.is_file():
            raise CheckpointError(f"the checkpoint is damaged: {path} is missing")
        if checksum(path) != manifest.checksums[name]:
            raise CheckpointError(f"the checkpoint is damaged: {path} fails its checksum")


def checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
