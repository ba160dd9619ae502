"""Whole jobs that a plugin offers as samples, to check and to time the kernels that they call."""

from __future__ import annotations

import contextlib
import io
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ds_accel._discovery import REFERENCE, registry
from ds_accel._dispatch import declared, pin
from ds_accel._foreign import load
from ds_accel.errors import ConfigurationError, FallbackWarning
from ds_accel.offers import Loader


@dataclass(frozen=True)
class Job:
    """A short run of a command on the selected device, which needs no network.

    `verify` is given what `run` returned, and judges it with `require`. Meanwhile every op is
    pinned to its reference, unless that is a tuned one.
    """

    name: str
    run: Callable[[], Any]
    verify: Callable[[Any], None]


def commands() -> dict[str, tuple[str, Loader]]:
    """Those that have samples, each with its plugin's name."""
    active = registry().active
    return {c.name: (p.name, c.samples) for p in active for c in p.commands if c.samples}


@contextlib.contextmanager
def samples(command: str, model: str | None = None, tiny: bool = False) -> Iterator[Iterable[Job]]:
    """They are made one by one, and print nothing."""
    if command not in (found := commands()):
        offered = ", ".join(found) or "none, without ds-accel-train or ds-accel-infer"
        raise ConfigurationError(f"{command!r} has no sample job; these have: {offered}")
    with (
        tempfile.TemporaryDirectory(prefix="ds-accel-") as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FallbackWarning)  # the results say so
        yield load(found[command][1])(Path(folder), model, tiny)


def verify(job: Job, result: Any) -> None:
    with on_references(name for name in loadable_ops() if not declared(name).tuned_reference):
        job.verify(result)


def loadable_ops() -> Iterator[str]:
    for name in registry().contracts:
        with contextlib.suppress(ConfigurationError):  # its own plugin's check says so
            declared(name)
            yield name


def served_dtypes(name: str, device: torch.device) -> list[torch.dtype]:
    """Those of an op's checked dtypes for which the device has a kernel."""
    op = declared(name)
    return [each for each in op.checked if op.has_kernel(device, *op.selector.dtypes_with(each))]


@contextlib.contextmanager
def on_references(ops: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as pins:
        for op in ops:
            pins.enter_context(pin(op, REFERENCE))
        yield
