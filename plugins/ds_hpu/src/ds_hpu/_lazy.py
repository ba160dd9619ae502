"""Lazy mode gathers work into one graph until it is told to run it."""

from __future__ import annotations

import habana_frameworks.torch.core as bridge
from habana_frameworks.torch.utils.internal import is_lazy


def mark_step() -> None:
    if is_lazy():
        bridge.mark_step()
