"""Making glibc keep freed memory for reuse, as device allocators do.

By default it unmaps every large block, so a buffer that is made anew at each step is faulted in
and zeroed anew, page by page. That costs several times more than filling it.
"""

from __future__ import annotations

import ctypes
import functools
import os

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_MAPPED, _IN_HEAP = 4, 7  # hblkhd and uordblks
_CACHING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any setting stops glibc from adapting its thresholds, so these are where it would have ended up.
_PLAIN = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}

_libc = ctypes.CDLL(None)
_caching = False


class _Statistics(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint * 10),)  # struct mallinfo


def is_ours_to_tune() -> bool:
    """Not if the user has tuned malloc, or if tensors do not come from it."""
    tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    return not tuned and "alloc" not in os.environ.get("GLIBC_TUNABLES", "") and _serves_tensors()


@functools.cache
def _serves_tensors() -> bool:
    """torch's Arm builds have their own allocator, and users preload others."""
    if not hasattr(_libc, "mallinfo"):
        return False
    _libc.mallinfo.restype = _Statistics

    def in_use() -> int:
        counts = _libc.mallinfo().counts
        return int(counts[_MAPPED] + counts[_IN_HEAP])

    before = in_use()
    untouched = torch.empty(2**26, dtype=torch.uint8, device="cpu")
    rise = (in_use() - before) % 2**32  # the counts wrap
    return untouched.nbytes // 2 < rise < 2**31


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
