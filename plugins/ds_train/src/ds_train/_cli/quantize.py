"""`ds-accel quantize`: calibrated rounding, saved as a folder."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_accel import DsAccelError
from ds_models.formats import FORMATS
from ds_models.options import DTYPES, add_model
from ds_train._cli.options import add_data, count, data_mistake, make_parser

if TYPE_CHECKING:
    from ds_train._data.corpus import Examples

_MOST_TOKENS = 2**20
_SECONDS_BETWEEN_LINES = 15


def main(argv: Sequence[str]) -> int:
    parser = make_parser(
        "quantize",
        "Quantize a language model, and save it. It is calibrated on --data, and on text that it "
        "writes itself where that is missing or short.",
    )
    add_model(parser)
    add = parser.add_argument
    add("--format", choices=FORMATS, default="int4", help="of the layers' weights")
    add("--out", required=True, type=Path, help="the folder to write")
    add("--overwrite", action="store_true", help="replace a finished model in --out")
    add("--tokens", type=count, default=16384, help="of text to calibrate on")
    add("--save-text", type=Path, metavar="FILE", help="also write that text to a new file")
    add("--dtype", choices=DTYPES, help="of all that stays in floats; else the stored one")
    add("--json", action="store_true", help="print the report as JSON")
    add_data(parser, required=False)
    options = parser.parse_args(argv)
    if mistake := data_mistake(options):
        parser.error(mistake)
    for name in ("prompt_column", "completion_column", "system", "max_length"):
        if vars(options)[name] is not None and options.data is None:
            parser.error(f"--{name.replace('_', '-')} needs --data")
    if options.tokens > _MOST_TOKENS:
        parser.error(f"--tokens can be at most {_MOST_TOKENS}")
    if file := options.save_text:
        has_folder = file.parent.is_dir() or file.parent.resolve() == options.out.resolve()
        if os.path.lexists(file) or not has_folder or file.resolve() == options.out.resolve():
            parser.error("--save-text must name a new file, in --out or in a folder that exists")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error("it runs as one process, without a launcher")
    report = _quantize(options)
    print(json.dumps(report, indent=2) if options.json else _summary(report))
    return 0


def _quantize(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    import ds_accel
    import ds_train
    from ds_accel.weights import WEIGHTS
    from ds_models.calibration import run
    from ds_models.pretrained import Pretrained
    from ds_train._cli.companions import Companions
    from ds_train._cli.dataset import load_dataset
    from ds_train._cli.loop import as_a_rank
    from ds_train._export.folder import check_new_model

    pretrained, out = Pretrained(options.model, options.base), options.out
    pretrained.require_floats("quantized again")
    pretrained.require_quantizable(options.format)
    for name in (pretrained.name, pretrained.base):
        if os.path.isdir(name) and out.exists() and out.samefile(name):
            raise DsAccelError(f"--out is {name}, whose model the result would overwrite")
    check_new_model(out, options.overwrite)
    _require_writable(out)
    companions = Companions(pretrained)
    texts: tuple[Iterable[Any], Iterable[Any]] = (), ()
    with as_a_rank(), tempfile.TemporaryDirectory() as scratch:
        if options.data is not None:
            data = load_dataset(options, pretrained, Path(scratch), datetime.now(), splits=True)
            texts = _shuffled(data.examples), _shuffled(data.held_out)
        dtype = (
            getattr(torch, DTYPES[options.dtype]) if options.dtype else pretrained.stored_dtype()
        )
        accelerator = ds_accel.get_accelerator()
        accelerator.expect_varied_shapes()
        accelerator.fast_fp32()
        accelerator.fast_bf16()
        given = pretrained, options.format, dtype, options.tokens
        result = run.quantize(*given, *texts, progress=_Progress())
        ds_train.export(out, result.model, companions)
    if options.save_text:
        written = "\n\n".join(pretrained.tokenizer.decode(each) for each in result.calibration)
        try:
            with options.save_text.open("x", encoding="utf-8") as file:
                file.write(written)
        except OSError as error:
            raise DsAccelError(f"the model is saved, but not its text: {error}") from None
    return {
        **{"out": str(out), "format": options.format, "bytes": (out / WEIGHTS).stat().st_size},
        **{"in_int8": result.in_int8, "tokens": sum(map(len, result.calibration))},
        **{"written_tokens": result.written, "held_out_tokens": result.held_out},
        **{"kl": result.divergence, "agreement": result.agreement},
    }


def _require_writable(out: Path) -> None:
    """Now, and not after minutes of work."""
    place = next(path for path in (out, *out.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        raise DsAccelError(f"cannot write to {out}: {error.strerror}") from None


def _shuffled(examples: Examples) -> Iterator[Any]:
    """A file may be sorted, and only some of it is needed."""
    import numpy as np

    for number in np.random.default_rng(0).permutation(examples.summary.count):
        yield from (sequence[:, 0] for sequence in examples.sequences([number]))


class _Progress:
    def __init__(self) -> None:
        self._phase, self._shown = "", 0.0

    def __call__(self, phase: str, done: int, total: int) -> None:
        is_due = phase != self._phase or time.monotonic() > self._shown + _SECONDS_BETWEEN_LINES
        if total and is_due:
            print(phase + f" {done}/{total}" * (total > 1), file=sys.stderr, flush=True)
            self._phase, self._shown = phase, time.monotonic()


def _summary(report: dict[str, Any]) -> str:
    from ds_train._cli.footprint import size_text

    lines = [
        f"{report['out']} has the model in {report['format']}, in {size_text(report['bytes'])}"
    ]
    if report["tokens"]:
        lines.append(
            f"calibrated on {report['tokens']:,} tokens, of which the model wrote "
            f"{report['written_tokens']:,}; {len(report['in_int8'])} matrices are in int8"
        )
    lines.append(
        f"on {report['held_out_tokens']:,} other tokens, its KL divergence is {report['kl']:.4f}, "
        f"and the top token is the same for {report['agreement']:.1%}"
    )
    return "\n".join(lines)
