"""The arguments of `ds-accel train`. Imports no torch, so help and mistakes answer at once."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path


def _number(kind: type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        wanted = f"a whole number of at least {low}" if kind is int else "a positive, finite number"
        limit = f" and below {high}" if high < math.inf else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}{limit}")

    return parse


_count = _number(int, 1)
_positive = _number(float, math.ulp(0))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ds-accel train",
        description="Train a small byte-level transformer on text.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="your text; else Python's own help topics")
    add("--device", help="a name from `ds-accel devices`; else the best one")
    add("--steps", type=_count, default=300, help="optimizer steps")
    add("--batch-size", type=_count, default=16, help="sequences in a step")
    add("--lr", type=_positive, default=3e-3, help="peak learning rate")
    add("--max-grad-norm", type=_positive, default=1.0, help="clip gradients to this norm")
    add("--eval-every", type=_count, default=50, help="steps between held-out evaluations")
    add("--seed", type=_number(int, 0, 2**32), default=0, help="for the weights and the batches")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("model").add_argument
    add("--context", type=_count, default=64, help="bytes in a sequence")
    add("--width", type=_count, default=128, help="hidden size")
    add("--layers", type=_count, default=3, help="transformer blocks")
    add("--heads", type=_count, default=4, help="attention heads")
    options = parser.parse_args(argv)
    if options.width % options.heads:
        parser.error(f"--width {options.width} is not a multiple of --heads {options.heads}")
    return options


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    from ds_train._cli.loop import train

    train(options)
    return 0
