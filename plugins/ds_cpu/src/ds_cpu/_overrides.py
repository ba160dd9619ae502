"""Replacing some of torch's CPU kernels, for the whole process, and putting them back.

Unlike a dispatch mode, this reaches every thread and costs other operators nothing. Autograd sits
above it, so backward passes gain too, and still save the tensors that they were given.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ds_cpu import _internals

Kernel = Callable[..., Any]  # takes the dispatch keys, then the operator's arguments
Wrappers = Mapping[str, Callable[[Kernel], Kernel]]

_lock = threading.Lock()
_active: list[Wrappers] = []
_library: torch.library.Library | None = None


def switch(wrappers: Wrappers, on: bool) -> None:
    global _library
    with _lock:
        if on == (wrappers in _active):
            return
        if on:
            _active.append(wrappers)
        else:
            _active.remove(wrappers)
        if _library is not None:
            _internals.unregister(_library)
            _library = None
        _library = _install() if _active else None


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in {name for wrappers in _active for name in wrappers}:
        original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")
        kernel = original.call_boxed
        for wrappers in _active:
            if name in wrappers:
                kernel = wrappers[name](kernel)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library
