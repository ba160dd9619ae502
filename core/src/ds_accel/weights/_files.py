"""Finding the files of weights behind a path or a hub name."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ds_accel.weights._source import Source, list_tensors

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
BASE_FORMAT = "quantization.json"  # beside an adapter that was trained on quantized weights
_PICKLED = "pytorch_model.bin"


class WeightFiles:
    def __init__(self, where: str | os.PathLike[str], revision: str | None = None) -> None:
        """It downloads the weights of a hub model, at `revision` if one is given."""
        self.name, path = os.fspath(where), Path(where).expanduser()
        self._folder = path.parent if path.is_file() else path
        self._revision, self._is_on_hub = revision, not path.exists()
        if self._is_on_hub and (not isinstance(where, str) or _is_path(where)):
            raise ValueError(f"there is no file or folder {where}")
        main = path if path.is_file() else self._find(WEIGHTS) or self._find(_PICKLED)
        if main is None:
            raise ValueError(
                f"{where} has no {WEIGHTS} and no {INDEX}; save the weights as safetensors "
                "under one of these names, as save_pretrained does"
            )
        self.paths = self._listed_in(main) if main.name.endswith(".index.json") else [main]

    def fetch(self, name: str) -> Path | None:
        """The path of a file that lies beside the weights, if there is one."""
        if not (self._folder / name).is_file():
            self._download([name])
        return path if (path := self._folder / name).is_file() else None

    def tensors(self, mapped: bool = False) -> dict[str, Source]:
        """With `mapped`, what is read is a view of its file, all of which then stays mapped."""
        found: dict[str, Source] = {}
        for path in self.paths:
            more = list_tensors(path, mapped)
            if repeated := found.keys() & more.keys():
                raise ValueError(f"{min(repeated)} is in more than one file of {self.name}")
            found.update(more)
        return found

    def _find(self, name: str) -> Path | None:
        self._download(names := [name, f"{name}.index.json"])
        return next(filter(Path.is_file, map(self._folder.joinpath, names)), None)

    def _listed_in(self, index: Path) -> list[Path]:
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is not an index of weights: {error!r}") from None
        self._download(names)
        for name in names:
            if not (self._folder / name).is_file():
                raise ValueError(f"{self.name} lacks {name}, which its index lists")
        return [self._folder / name for name in names]

    def _download(self, names: Iterable[str]) -> None:
        if not self._is_on_hub:
            return
        try:
            from huggingface_hub import snapshot_download
        except ImportError:
            raise ValueError(
                f"there is no folder {self.name}, and a hub name needs the package huggingface_hub"
            ) from None
        try:
            patterns = list(map(glob.escape, names))
            folder = snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
        except Exception as error:  # the hub and its HTTP client have many
            cause = " ".join(str(error).split())
            raise ValueError(f"{self.name} is no folder, and the hub says: {cause}") from None
        self._folder = Path(folder)
        self._revision = self._folder.name  # its commit, so that later files are of the same one


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.endswith((".safetensors", ".json"))
