"""Reading a pickle that anyone may have written. A plain one can run any code."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def load(path: Path, allowed: Mapping[str, Any], encoding: str = "ASCII") -> Any:
    """It imports nothing. `allowed` has what stands for each name that the file may use."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (full := f"{module}.{name}") not in allowed:
                raise pickle.UnpicklingError(f"it asks to run {full!a}".replace("'", ""))
            return allowed[full]

    with path.open("rb") as file:
        return Unpickler(file, encoding=encoding).load()
