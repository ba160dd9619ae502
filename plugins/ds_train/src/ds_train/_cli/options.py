"""The arguments that the commands share. Imports no torch, so mistakes answer at once."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from ds_train._checkpoint.folder import MANIFEST

ADAMWS = ("adamw", "lean-adamw")  # these go through prepare()
OPTIMIZERS = (*ADAMWS, "lamb", "onebit-adam", "onebit-lamb", "zero-one-adam")
_OPTIMIZER_HELP = "lean-adamw keeps 8-bit state, and the last three compress what ranks exchange"


def _number(kind: type[float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= kind(text) < high:
                return kind(text)
        except ValueError:
            pass
        wanted = f"a {'whole' if kind is int else 'finite'} number of at least {low}"
        wanted = "a positive, finite number" if 0 < low < 1 else wanted
        limit = f" and below {high}" if high < math.inf else ""
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}{limit}")

    return parse


count = _number(int, 1)
positive = _number(float, math.ulp(0))
probability = _number(float, 0, 1)


class _Formatter(argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        says_nothing = action.default is None or action.default is False
        return action.help if says_nothing else super()._get_help_string(action)


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"ds-accel {command}", None, description)
    parser.formatter_class = _Formatter
    parser.set_defaults(command=command)
    return parser


def add_model_and_data(parser: argparse.ArgumentParser) -> None:
    from ds_models.options import add_model  # `train` and `export` work without that package

    add_model(parser)
    add = parser.add_argument
    add("--no-fuse", action="store_true", help="keep transformers' own forward and backward")
    add_data(parser, required=True)


def add_data(parser: argparse.ArgumentParser, required: bool) -> None:
    from ds_models.options import text

    add = parser.add_argument_group("data").add_argument
    kinds = "CSV, TSV, Parquet, JSON, JSON Lines, text, or a hub's OWNER/NAME[:SUBSET][@SPLIT]"
    add("--data", required=required, metavar="FILE", help=kinds)
    add("--prompt-column", metavar="NAME", help="the column of what the user says")
    add("--completion-column", metavar="NAME", help="the column of what the model answers")
    add("--system", type=text, metavar="TEXT", help="a system prompt, for each chat that has none")
    add(
        "--max-length",
        type=_number(int, 2),
        help="cut examples to so many tokens; else to the model's limit",
    )


def data_mistake(options: argparse.Namespace) -> str | None:
    if options.prompt_column and options.prompt_column == options.completion_column:
        return "--prompt-column and --completion-column must differ"
    return None


def add_shared(parser: argparse.ArgumentParser, defaults: Mapping[str, str]) -> None:
    """`defaults` describes those that depend on the run."""

    def help_for(name: str, meaning: str) -> str:
        return f"{meaning}; else {defaults[name]}" if name in defaults else meaning

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=count, help="optimizer steps")
    add("--batch-size", type=count, help="examples in a step, over all ranks")
    add(
        "--accumulate", type=count, default=1, help="the fewest passes for a rank's share of a step"
    )
    add("--optimizer", choices=OPTIMIZERS, help=help_for("optimizer", _OPTIMIZER_HELP))
    add("--freeze-step", type=count, help="when compression sets in; else a sixth of the way")
    add("--lr", type=positive, help=help_for("lr", "peak learning rate"))
    add(
        "--warmup",
        type=_number(float, 0),
        default=0.05,
        help="steps of rising --lr, or below 1 their share",
    )
    add(
        "--max-grad-norm",
        type=_number(float, 0),
        default=1.0,
        help="clip gradients to this norm, unless it is 0",
    )
    add("--seed", type=_number(int, 0, 2**32), default=0, help="for new weights and the batches")
    add = parser.add_argument_group("where and how").add_argument
    add("--device", help="a name from `ds-accel devices`; else the best one")
    add("--ranks", type=count, help="processes to start on this machine; else one")
    add("--stage", type=int, choices=range(4), default=0, help="ZeRO stage")
    add("--dtype", choices=["fp32", "bf16"], help=help_for("dtype", "of weights and activations"))
    add("--offload", action="store_true", help="keep the optimizer's state in host memory")
    add = parser.add_argument_group("output").add_argument
    add("--eval-every", type=count, help=help_for("eval_every", "steps between evaluations"))
    add("--save", type=Path, metavar="DIR", help="keep the latest checkpoint here")
    add(
        "--save-every",
        type=count,
        help=help_for("save_every", "steps between saves; the last is saved"),
    )
    add("--resume", type=Path, metavar="DIR", help="go on from this checkpoint")
    add("--plot", type=Path, metavar="FILE", help="draw the held-out loss, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the report as JSON")


def ranks_of(options: argparse.Namespace) -> int:
    return int(os.environ.get("WORLD_SIZE") or options.ranks or 1)


def shared_mistake(options: argparse.Namespace, resumes_itself: bool = False) -> str | None:
    ranks, optimizer = ranks_of(options), options.optimizer or ADAMWS[0]
    if options.batch_size < ranks * options.accumulate:
        return (
            f"--batch-size must be at least ranks x --accumulate, or {ranks * options.accumulate}"
        )
    if optimizer not in ADAMWS and (options.stage or options.offload):
        return f"--optimizer {options.optimizer} cannot be sharded or offloaded; use --stage 0"
    if options.freeze_step and optimizer in (*ADAMWS, "lamb"):
        return f"--freeze-step is for the optimizers that compress, not {optimizer}"
    resume = options.resume or (resumes_itself and options.save)
    resumes_there = resume and options.save and resume.resolve() == options.save.resolve()
    if options.save and not resumes_there and (options.save / MANIFEST).exists():
        return f"--save {options.save} holds a checkpoint; give --resume too, or another folder"
    if options.plot:
        if options.plot.suffix not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            return f"--plot {options.plot} must be a .png, .svg or .pdf in a folder that exists"
        if not find_spec("matplotlib"):
            return "--plot needs matplotlib; install it"
    return None
