"""The options that mean the same in every command. Imports no torch, so mistakes answer at once."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # as torch names them


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a language model or an adapter, by hub name or folder")
    add("--base", help="the model under an adapter, in place of the one that the adapter names")


def add_placement(parser: argparse.ArgumentParser, dtypes: Sequence[str], default: str) -> None:
    add = parser.add_argument
    add("--dtype", choices=dtypes, help=f"of weights and activations; else {default}")
    add("--device", help="a name from `ds-accel devices`; else the best one")


def text(given: str) -> str:
    """The type of an option whose value goes into a prompt."""
    if any("\ud800" <= character <= "\udfff" for character in given):
        raise argparse.ArgumentTypeError("it is not valid UTF-8")
    return given
