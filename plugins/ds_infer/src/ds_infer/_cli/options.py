"""The arguments of `ds-accel generate`. Imports no torch, so help and mistakes answer at once."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from ds_accel.commands import become_a_rank


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ds-accel generate",
        description="Stream a continuation to stdout, and report the speed on stderr.",
    )
    add = parser.add_argument
    add(
        "--model",
        required=True,
        metavar="NAME_OR_DIR",
        help="a decoder, or a LoRA adapter for one, by hub name or folder",
    )
    add("--prompt", required=True, metavar="TEXT")
    add("--chat", action="store_true", help="send the prompt as a user's message; print the reply")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, default=0.0, help="sample at this; default: 0, for greedy")
    add("--top-p", type=float, metavar="P", help="sample the likeliest tokens that add up to this")
    add("--seed", type=int, default=0, help="for sampling; default: 0")
    add("--dtype", choices=["fp32", "bf16", "fp16"], help="default: the checkpoint's own")
    add("--quantize", choices=["int8", "int4"], help="shrink the weights as they load")
    add("--ranks", type=int, help="processes to split the model over; default: one")
    add("--device", help="a name from `ds-accel devices`; default: the best one")
    add("--json", action="store_true", help="print the text, tokens and speed as JSON, at the end")
    return parser


def _mistake(options: argparse.Namespace) -> str | None:
    if options.max_new_tokens < 1 or (options.ranks is not None and options.ranks < 1):
        return "--max-new-tokens and --ranks must be at least 1"
    if options.temperature and not 1e-6 <= options.temperature <= 1e6:
        return "--temperature must be 0, or from 1e-6 to 1e6"
    if options.top_p is not None and not 0 < options.top_p <= 1:
        return "--top-p must be above 0, and at most 1"
    if options.top_p is not None and not options.temperature:
        return "--top-p is for sampling, so it needs a --temperature above 0"
    if not 0 <= options.seed < 2**32:
        return f"--seed must be from 0 to {2**32 - 1}"
    if any("\ud800" <= character <= "\udfff" for character in options.prompt):
        return "--prompt is not valid UTF-8"
    return None if options.prompt else "--prompt is empty"


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if mistake := _mistake(options):
        parser.error(mistake)
    become_a_rank(parser, argv, options.ranks, options.device)
    from ds_infer._cli.generate import generate

    generate(options)
    return 0
