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
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ds_accel import DsAccelError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


class CheckpointError(DsAccelError):
    """A checkpoint could not be saved, or is missing, damaged or for another model."""


class Manifest(NamedTuple):
    data: Path
    checksums: dict[str, str]


def start(folder: Path) -> Path:
    """A new data folder. Those that failed saves left are removed first, to free their space."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists():
        remove_all_but(folder, None)
    else:
        with contextlib.suppress(CheckpointError):  # if in doubt, keep all until this save is whole
            remove_all_but(folder, read_manifest(folder).data)
    data = folder / f"data-{secrets.token_hex(8)}"
    data.mkdir()
    return data


def commit(folder: Path, manifest: Manifest) -> None:
    content = {"format": FORMAT_VERSION, "data": manifest.data.name, "files": manifest.checksums}
    draft = manifest.data / MANIFEST
    write_durably(draft, json.dumps(content, indent=1).encode())
    _sync(manifest.data)
    _sync(folder)
    draft.replace(folder / MANIFEST)
    _sync(folder)


def remove_all_but(folder: Path, keep: Path | None) -> None:
    for path in folder.iterdir():
        if _DATA_FOLDER.fullmatch(path.name) and path != keep:
            discard(path)


def discard(data: Path) -> None:
    shutil.rmtree(data, ignore_errors=True)


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] != FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format {content['format']}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade ds-accel-train"
            )
        if not _DATA_FOLDER.fullmatch(content["data"]) or ".metadata" not in content["files"]:
            raise ValueError("it names no data")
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


def write_durably(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
