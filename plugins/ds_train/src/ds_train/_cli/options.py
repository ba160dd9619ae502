"""The arguments of `ds-accel train`. Imports no torch, so help and mistakes answer at once."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from ds_train._checkpoint_folder import MANIFEST

_PEAK_RATES = {
    "adamw": 3e-3,
    "lamb": 3e-2,
    "onebit-adam": 3e-3,
    "onebit-lamb": 3e-2,
    "zero-one-adam": 3e-3,
}
_TEXT_MODEL = {
    "context": (64, "bytes in a sequence"),
    "width": (128, "hidden size"),
    "layers": (3, "transformer blocks"),
    "heads": (4, "attention heads"),
}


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ds-accel train",
        description="Train a byte-level transformer on text, or a CNN on images.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--task", choices=["text", "image"], default="text", help="what to learn")
    add("--data", type=Path, metavar="PATH", help="a text file or a CIFAR-10 folder; else built in")
    add("--steps", type=_count, default=300, help="optimizer steps")
    add("--batch-size", type=_count, default=32, help="examples in a step, over all ranks")
    add("--accumulate", type=_count, default=1, help="passes into which a rank splits its share")
    add("--optimizer", choices=_PEAK_RATES, default="adamw", help="the last three compress")
    add("--freeze-step", type=_count, help="when compression sets in; else a sixth of the way")
    add("--lr", type=_positive, help="peak learning rate; else 0.003, or 0.03 for LAMB")
    add("--max-grad-norm", type=_positive, default=1.0, help="clip gradients to this norm")
    add("--seed", type=_number(int, 0, 2**32), default=0, help="for the weights and the batches")
    add = parser.add_argument_group("where and how").add_argument
    add("--device", help="a name from `ds-accel devices`; else the best one")
    add("--ranks", type=_count, help="processes to start on this machine; else one")
    add("--stage", type=int, choices=range(4), default=0, help="ZeRO stage")
    add("--dtype", choices=["fp32", "bf16"], default="fp32", help="of weights and activations")
    add("--offload", action="store_true", help="keep the optimizer's state in host memory")
    add = parser.add_argument_group("output").add_argument
    add("--eval-every", type=_count, default=50, help="steps between held-out evaluations")
    add("--save", type=Path, metavar="DIR", help="keep the latest checkpoint here")
    add("--save-every", type=_count, default=100, help="steps between saves; the last is saved too")
    add("--resume", type=Path, metavar="DIR", help="go on from this checkpoint")
    add("--plot", type=Path, metavar="FILE", help="draw the held-out loss, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("text model").add_argument
    for name, (default, meaning) in _TEXT_MODEL.items():
        add(f"--{name}", type=_count, default=default, help=meaning)
    return parser


def _mistake(options: argparse.Namespace) -> str | None:
    ranks = int(os.environ.get("WORLD_SIZE") or options.ranks or 1)
    if options.ranks not in (None, ranks):
        return f"--ranks {options.ranks} contradicts the launcher, which started {ranks}"
    if options.batch_size < ranks * options.accumulate:
        return (
            f"--batch-size must be at least ranks x --accumulate, or {ranks * options.accumulate}"
        )
    if options.optimizer != "adamw" and (options.stage or options.offload):
        return f"--optimizer {options.optimizer} cannot be sharded or offloaded; use --stage 0"
    if options.freeze_step and options.optimizer in ("adamw", "lamb"):
        return f"--freeze-step is for the optimizers that compress, not {options.optimizer}"
    if options.width % options.heads:
        return f"--width {options.width} is not a multiple of --heads {options.heads}"
    for name, (default, _) in _TEXT_MODEL.items():
        if options.task != "text" and getattr(options, name) != default:
            return f"--{name} is for the text task"
    resumes_there = (
        options.resume and options.save and options.resume.resolve() == options.save.resolve()
    )
    if options.save and not resumes_there and (options.save / MANIFEST).exists():
        return f"--save {options.save} holds a checkpoint; give --resume too, or another folder"
    if options.plot:
        if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            return f"--plot {options.plot} must be a .png, .svg or .pdf in a folder that exists"
        if not find_spec("matplotlib"):
            return "--plot needs matplotlib; install it"
    return None


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if mistake := _mistake(options):
        parser.error(mistake)
    options.lr = options.lr or _PEAK_RATES[options.optimizer]
    if options.device:
        os.environ["DS_ACCEL_DEVICE"] = options.device
    if (options.ranks or 1) > 1 and "WORLD_SIZE" not in os.environ:
        launch = ["-m", "ds_accel", "launch", "-n", str(options.ranks)]
        os.execv(sys.executable, [sys.executable, *launch, "-m", "--", "ds_accel", "train", *argv])
    from ds_train._cli.loop import train

    train(options)
    return 0
