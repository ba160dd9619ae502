"""Finding the safetensors files behind a path or a hub name."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path

from ds_accel.weights._source import Source, list_tensors

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"


class WeightFiles:
    """`fetch` gives the path of a file that lies beside the weights, or None."""

    fetch: Callable[[str], Path | None]

    def __init__(self, where: str | os.PathLike[str]) -> None:
        self.name, path = os.fspath(where), Path(where).expanduser()
        if path.is_file():
            self.fetch = _from_folder(path.parent)
            self.paths = self._listed_in(path) if path.name.endswith(".index.json") else [path]
            return
        if path.is_dir():
            self.fetch = _from_folder(path)
        elif not isinstance(where, str) or where.startswith(("/", ".", "~")) or _is_file(where):
            raise ValueError(f"there is no file or folder {where}")
        else:
            self.fetch = _from_hub(where)
        if single := self.fetch(WEIGHTS):
            self.paths = [single]
        elif index := self.fetch(INDEX):
            self.paths = self._listed_in(index)
        else:
            raise ValueError(
                f"{where} has no {WEIGHTS} and no {INDEX}; save the weights as safetensors "
                "under one of these names, as save_pretrained does"
            )

    def tensors(self) -> dict[str, Source]:
        found: dict[str, Source] = {}
        for path in self.paths:
            more = list_tensors(path)
            if repeated := found.keys() & more.keys():
                raise ValueError(f"{min(repeated)} is in more than one file of {self.name}")
            found.update(more)
        return found

    def _listed_in(self, index: Path) -> list[Path]:
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is not an index of weights: {error!r}") from None
        paths = []
        for name in names:
            if not (path := self.fetch(name)):
                raise ValueError(f"{self.name} lacks {name}, which its index lists")
            paths.append(path)
        return paths


def _is_file(name: str) -> bool:
    return name.endswith((".safetensors", ".json"))


def _from_folder(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: folder / name if (folder / name).is_file() else None


def _from_hub(repository: str) -> Callable[[str], Path | None]:
    try:
        from huggingface_hub import errors, hf_hub_download, is_offline_mode
    except ImportError:
        raise ValueError(
            f"there is no folder {repository}, and a hub name needs the package huggingface_hub"
        ) from None

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub and its HTTP client have many
            if isinstance(error, errors.LocalEntryNotFoundError) and is_offline_mode():
                return None
            cause = " ".join(str(error).split())
            raise ValueError(f"{repository} is no folder, and the hub says: {cause}") from None

    return fetch
