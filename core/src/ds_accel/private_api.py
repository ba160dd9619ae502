"""Reaching private names of torch and transformers, which any release of theirs may remove.

A path is `module:attribute`, where the attribute may be dotted.
"""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

from ds_accel.errors import UnsupportedError


def find(path: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return fallback


def require(path: str, purpose: str) -> Any:
    """For a name with no public stand-in. `purpose` says what cannot work without it."""
    if (found := find(path, find)) is find:
        raise missing(path.replace(":", "."), purpose)
    return found


def missing(name: str, purpose: str) -> UnsupportedError:
    """`name` begins with the library that lacks it."""
    library = name.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return UnsupportedError(
        f"{purpose} needs {name}, which {library} {version} does not have; "
        f"upgrade ds-accel, or install an earlier {library}"
    )
