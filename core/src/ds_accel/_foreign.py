"""Running plugins' code so that a fault becomes a reason rather than a crash."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from ds_accel.offers import Loader, Probe

# Some vendor libraries call sys.exit(), or panic, when they dislike the machine.
PLUGIN_FAULTS = BaseException


def describe(error: BaseException) -> str:
    """A caught fault as one line. Ctrl-C is no fault, so it is raised again."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    return " ".join(f"{type(error).__name__}: {error}".split())


def load(loader: Loader) -> Any:
    return pkgutil.resolve_name(loader) if isinstance(loader, str) else loader()


def run_probe(probe: Callable[[], object]) -> Probe:
    try:
        answer = probe()
    except PLUGIN_FAULTS as error:
        return Probe.broken(describe(error))
    if not isinstance(answer, Probe) or answer.state not in ("ready", "absent", "broken"):
        return Probe.broken(f"its probe returned {answer!r}, not a Probe")
    return Probe(answer.state, str(answer.reason))
