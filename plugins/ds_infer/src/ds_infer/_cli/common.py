"""What the commands share: starting an engine, and showing a reply."""

from __future__ import annotations

import argparse
import sys
import warnings
from typing import TextIO

import torch

from ds_accel.commands import fit_threads, printable
from ds_infer._engine.engine import Engine
from ds_infer._engine.vocabulary import Vocabulary
from ds_models import hub
from ds_models.options import DTYPES
from ds_models.pretrained import Pretrained


def vocabulary_of(pretrained: Pretrained) -> Vocabulary:
    """For checks before the weights load, since they may be a long download."""
    return Vocabulary(pretrained.tokenizer, pretrained.words, pretrained.stop_ids)


def start_engine(pretrained: Pretrained, options: argparse.Namespace, ranks: int = 1) -> Engine:
    fit_threads()
    options.quantize = options.quantize or pretrained.base_format
    with warnings.catch_warnings(), hub.using(pretrained.name):
        warnings.filterwarnings("ignore", ".*runs on transformers' own code")
        engine = Engine(
            pretrained,
            options.quantize,
            dtype=options.dtype and getattr(torch, DTYPES[options.dtype]),
            cache_tokens=options.cache_tokens,
            tensor_parallel=ranks > 1,
        )
    for note in engine.notes:
        print(note, file=sys.stderr)
    return engine


def show(text: str, file: TextIO) -> None:
    print(printable(text) if file.isatty() else text, end="", file=file, flush=True)
