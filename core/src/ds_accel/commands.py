"""Helpers for a plugin's commands. They import no torch, so mistakes answer at once."""

from __future__ import annotations

import argparse
import codecs
import io
import os
import re
import sys
from collections.abc import Mapping, Sequence

from ds_accel._selection import DEVICE_VARIABLE

_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def become_a_rank(
    parser: argparse.ArgumentParser, argv: Sequence[str], ranks: int | None, device: str | None
) -> None:
    """Returns in a process that is to do the work. Any other turns into `ds-accel launch`.

    The parser's `prog` is "ds-accel COMMAND", and each rank runs that command with `argv`.
    """
    launched = os.environ.get("WORLD_SIZE")
    if launched and ranks not in (None, int(launched)):
        parser.error(f"--ranks {ranks} contradicts the launcher, which started {launched}")
    if device:
        os.environ[DEVICE_VARIABLE] = device
    if (ranks or 1) > 1 and not launched:
        launch = ["-m", "ds_accel", "launch", "-n", str(ranks), "-m", "--", "ds_accel"]
        # torchrun treats each argument as a template, and would rewrite ${local_rank} or $$.
        escaped = [argument.replace("$", "$$") for argument in argv]
        os.execv(sys.executable, [sys.executable, *launch, parser.prog.split()[-1], *escaped])


def fit_threads() -> None:
    """torch starts a thread for each of the machine's cores, whatever a container allows."""
    import torch

    from ds_accel import get_accelerator
    from ds_accel.host import HostAccelerator

    accelerator = get_accelerator()
    if isinstance(accelerator, HostAccelerator) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), accelerator.core_count()))


def decoding(file: io.BufferedReader) -> io.TextIOWrapper:
    """UTF-8, or what a byte-order mark names. Bad bytes come through, to be named by their line."""
    start = file.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(file, encoding, "surrogateescape")


def printable(text: str) -> str:
    """With the characters that a terminal would obey written out, but for tabs and newlines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: f"\\x{ord(m[0]):02x}", text)


def table(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    cells = [[column.upper() for column in columns]]
    cells += [[str(row[column]) for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
