"""For a plugin's command that takes `--ranks`. It imports no torch, so mistakes answer at once."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from ds_accel._selection import DEVICE_VARIABLE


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
