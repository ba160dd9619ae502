"""The arguments of `ds-accel train`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from ds_accel.commands import become_a_rank
from ds_train._cli.options import add_shared, count, make_parser, shared_mistake

_TEXT_MODEL = {
    "context": (64, "bytes in a sequence"),
    "width": (128, "hidden size"),
    "layers": (3, "transformer blocks"),
    "heads": (4, "attention heads"),
}


def _parser() -> argparse.ArgumentParser:
    parser = make_parser("train", "Train a byte-level transformer on text, or a CNN on images.")
    add = parser.add_argument
    add("--task", choices=["text", "image"], default="text", help="what to learn")
    add("--data", type=Path, metavar="PATH", help="a text file or a CIFAR-10 folder; else built in")
    add_shared(parser, {"lr": "0.003, or 0.03 for LAMB"})
    parser.set_defaults(optimizer="adamw", dtype="fp32", out=None, is_adapter=False)
    parser.set_defaults(steps=300, batch_size=32, eval_every=50, save_every=100)
    add = parser.add_argument_group("text model").add_argument
    for name, (default, meaning) in _TEXT_MODEL.items():
        add(f"--{name}", type=count, default=default, help=meaning)
    return parser


def _mistake(options: argparse.Namespace) -> str | None:
    if options.width % options.heads:
        return f"--width {options.width} is not a multiple of --heads {options.heads}"
    for name, (default, _) in _TEXT_MODEL.items():
        if options.task != "text" and getattr(options, name) != default:
            return f"--{name} is for the text task"
    return None


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if mistake := shared_mistake(options) or _mistake(options):
        parser.error(mistake)
    options.lr = options.lr or (3e-2 if options.optimizer.endswith("lamb") else 3e-3)
    become_a_rank(parser, argv, options.ranks, options.device)
    from ds_train._cli import loop
    from ds_train._cli.image import ImageTask
    from ds_train._cli.resuming import earlier_run, require_same_run
    from ds_train._cli.text import TextTask

    task = (ImageTask if options.task == "image" else TextTask)(options)
    with loop.as_a_rank():
        if earlier := earlier_run(options):
            require_same_run(options, task.identity, earlier)
        loop.run(options, task, earlier)
    return 0
