"""An export on disk. It is written beside its place, and moved there only once it is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from ds_accel import DsAccelError
from ds_accel.weights import BASE_FORMAT, INDEX, WEIGHTS, bytes_of, header, read_metadata
from ds_train._export.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Layout
from ds_train._files import locked, sync

_METADATA = {"format": "pt", "exported_by": "ds-accel"}
_DRAFT = ".ds-accel-export"
_TOKENIZER_FILES = (  # as patterns
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_PATIENCE = 10  # seconds, for an export that was just killed to let go


def check_destination(folder: Path, weights_file: str) -> None:
    """An export replaces only an export of its own kind. Loaders would mix it with the rest."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise DsAccelError(f"{folder} is not a folder")
    ours = exported_weights(folder) == weights_file
    own_config = ADAPTER_CONFIG if weights_file == ADAPTER_WEIGHTS else CONFIG
    for name in (WEIGHTS, INDEX, ADAPTER_WEIGHTS, CONFIG, ADAPTER_CONFIG):
        path = folder / name
        if not os.path.lexists(path) or (ours and name in (weights_file, own_config)):
            continue
        if name != own_config or not _is_model_config(path):
            kind = "an adapter" if weights_file == ADAPTER_WEIGHTS else "a whole model"
            raise DsAccelError(
                f"{path} is not from an earlier export of {kind}; export elsewhere, or remove it"
            )


def check_new_model(folder: Path, overwrite: bool) -> None:
    """For a command that is to write a whole model there."""
    check_destination(folder, WEIGHTS)
    if exported_weights(folder) and not overwrite:
        raise DsAccelError(f"{folder} holds a finished model; give --overwrite to replace it")


def exported_weights(folder: Path) -> str | None:
    """The name of the weights that an export has left in the folder."""
    paths = (folder / WEIGHTS, folder / ADAPTER_WEIGHTS)
    return next((path.name for path in paths if path.is_file() and _is_export(path)), None)


def remove_other_kind(folder: Path, weights_file: str) -> None:
    """So that an adapter can replace a whole model's export, or the other way."""
    if (found := exported_weights(folder)) and found != weights_file:
        (folder / found).unlink()
        (folder / (ADAPTER_CONFIG if found == ADAPTER_WEIGHTS else CONFIG)).unlink(missing_ok=True)


def _is_export(path: Path) -> bool:
    with contextlib.suppress(ValueError):
        return read_metadata(path) == _METADATA
    return False


def _is_model_config(path: Path) -> bool:
    """Users save one ahead of the weights, and a killed export may leave one."""
    return any(key in path.read_bytes() for key in (b'"model_type"', b'"peft_type"'))


class Draft:
    def __init__(self, folder: Path, place: Path, layout: Layout, file: IO[bytes]) -> None:
        self._folder, self._place, self._layout, self._file = folder, place, layout, file

    def append(self, tensor: Tensor) -> None:
        """In the order of `write_order`."""
        self._file.write(bytes_of(tensor))

    def commit(self, tokenizer: Any) -> None:
        self._file.close()
        for name, text in self._layout.texts.items():
            (self._place / name).write_text(text, "utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(self._place)
        files = [path for path in self._place.rglob("*") if path.is_file()]
        for path in (*files, self._place):
            sync(path)
        if self._place.parent != self._folder:
            self._place.rename(self._folder)
        else:  # the weights go last, so that whoever finds them finds the rest
            self._remove_stale([BASE_FORMAT])
            if tokenizer is not None:
                self._remove_stale((*_TOKENIZER_FILES, *getattr(tokenizer, "replaces", ())))
            for path in sorted(files, key=lambda path: path.name == self._layout.weights_file):
                target = self._folder / path.relative_to(self._place)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        sync(self._place.parent)

    def _remove_stale(self, patterns: Iterable[str]) -> None:
        """An earlier export's chat template, for one, would be loaded with the new tokenizer."""
        for path in (path for pattern in patterns for path in self._folder.glob(pattern)):
            if not (self._place / path.relative_to(self._folder)).exists():
                path.unlink()


@contextlib.contextmanager
def drafting(folder: Path, layout: Layout, tensors: Mapping[str, Tensor]) -> Iterator[Draft]:
    """`tensors` gives the shapes and dtypes. Unless it is committed, the draft is removed."""
    folder = folder.resolve()
    opening = header(tensors, _METADATA)
    check_destination(folder, layout.weights_file)
    # A folder that exists may be a mount point, or hold the user's files, so it is not replaced.
    place = folder / _DRAFT if folder.exists() else folder.with_name(f".{folder.name}{_DRAFT}")
    place.mkdir(parents=True, exist_ok=True)
    with locked(place, exclusive=True, patience=_PATIENCE):
        try:
            for leftover in place.iterdir():  # of an export that was killed
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            with contextlib.ExitStack() as stack:
                file = (place / layout.weights_file).open("wb")
                stack.callback(_close_quietly, file)
                file.write(opening)
                yield Draft(folder, place, layout, file)
        finally:
            shutil.rmtree(place, ignore_errors=True)


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # after a full disk, flushing would fail once more
        file.close()
