"""Making glibc keep freed memory for reuse, as device allocators do.

By default it unmaps every large block, so a buffer that is made anew at each step is faulted in
and zeroed anew, page by page. That costs several times more than filling it.
"""

from __future__ import annotations

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_CACHING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any setting stops glibc from adapting its thresholds, so these are where it would have ended up.
_PLAIN = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}

_libc = ctypes.CDLL(None)
_caching = False


def is_ours_to_tune() -> bool:
    """Not if the user has tuned malloc, or has replaced it."""
    tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    return not tuned and "alloc" not in os.environ.get("LD_PRELOAD", "") + os.environ.get(
        "GLIBC_TUNABLES", ""
    )


def switch(on: bool) -> bool:
    global _caching
    if on != _caching and hasattr(_libc, "malloc_trim"):
        release()
        for setting in (_CACHING if on else _PLAIN).items():
            _libc.mallopt(*setting)
        _caching = on
    return _caching


def release() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
