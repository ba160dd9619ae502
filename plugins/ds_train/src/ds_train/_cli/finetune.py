"""The arguments of `ds-accel finetune`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ds_accel.commands import become_a_rank
from ds_train._checkpoint_folder import MANIFEST
from ds_train._cli.options import (
    add_shared,
    count,
    make_parser,
    positive,
    shared_mistake,
)

_CHECKPOINT = "checkpoint"


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "finetune",
        "Fine-tune a pretrained language model, and export it. The checkpoint goes to "
        f"OUT/{_CHECKPOINT}, and the same command resumes from it.",
    )
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--data", required=True, type=Path, metavar="FILE", help="text, JSON Lines or a JSON array")
    add("--out", required=True, type=Path, help="the folder for from_pretrained to open")
    add("--lora", type=count, metavar="RANK", help="train and export a LoRA adapter alone")
    add("--max-length", type=count, help="tokens in an example; else 1024, or the model's limit")
    add("--epochs", type=positive, help="passes over the data, in place of --steps; else 3")
    add("--no-fuse", action="store_true", help="keep transformers' own forward and backward")
    rates = "5e-5, 3e-4 with --lora, and 20 times those for LAMB"
    add_shared(parser, rates, intervals="; else a quarter of the run, up to 100")
    parser.set_defaults(batch_size=8)
    return parser


def _mistake(options: argparse.Namespace) -> str | None:
    if options.steps and options.epochs:
        return "give --steps or --epochs, not both"
    if options.max_length == 1:
        return "--max-length must be at least 2"
    for package in ["transformers", "jinja2", *["peft"] * bool(options.lora)]:
        if not find_spec(package):
            return f"this needs the package {package}; install it"
    return None


def _choose_checkpoint(options: argparse.Namespace) -> None:
    options.save = options.save or options.out / _CHECKPOINT
    if options.resume is None and (options.save / MANIFEST).exists():
        options.resume = options.save
    elif options.resume and (options.resume / _CHECKPOINT / MANIFEST).exists():
        options.resume /= _CHECKPOINT  # it names an earlier --out


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    _choose_checkpoint(options)
    if mistake := shared_mistake(options) or _mistake(options):
        parser.error(mistake)
    for_lamb = 20 if options.optimizer.endswith("lamb") else 1
    options.lr = options.lr or (3e-4 if options.lora else 5e-5) * for_lamb
    become_a_rank(parser, argv, options.ranks, options.device)
    from ds_train._cli.language_model import LanguageModelTask
    from ds_train._cli.loop import run

    run(options, LanguageModelTask(options))
    return 0
