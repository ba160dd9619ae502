"""Keeping torch.compile out of this backend's Python code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
_SKIP_ALL = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def untraced(function: _Function) -> _Function:
    """Dynamo compiles each Python frame that it sees start, even one that C++ calls.

    This marks the code itself. `torch.compiler.disable` would cost microseconds at every call.
    """
    _frames.set_code_exec_strategy(function.__code__, _SKIP_ALL)
    return function
