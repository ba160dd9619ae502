"""The files beside an export's weights."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Collection
from pathlib import Path

from ds_models import hub
from ds_models.pretrained import Pretrained


class Companions:
    """It stands where `export` takes a tokenizer."""

    replaces = tuple(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre"))

    def __init__(self, pretrained: Pretrained, stop_ids: Collection[int] = ()) -> None:
        self._tokenizer = pretrained.tokenizer
        self._generation = copy.deepcopy(pretrained.generation_config)
        if new := sorted({*stop_ids} - {*pretrained.stop_ids}):
            self._generation.eos_token_id = pretrained.stop_ids + new
        with hub.using(pretrained.base):
            names = self.replaces if pretrained.config.sub_configs else ()
            self._files = [path for name in names if (path := pretrained.files.fetch(name))]

    def save_pretrained(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(self._generation.to_json_string(), "utf-8")
        for path in self._files:
            shutil.copyfile(path, folder / path.name)
