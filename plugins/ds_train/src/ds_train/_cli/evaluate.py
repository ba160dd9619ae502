"""`ds-accel evaluate`: a model's loss and accuracy on the tokens that `finetune` would learn."""

from __future__ import annotations

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ds_accel import DsAccelError
from ds_accel.commands import become_a_rank
from ds_models.formats import FORMATS
from ds_models.options import add_placement
from ds_train._cli.options import add_model_and_data, data_mistake, make_parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser("evaluate", "Print a model's loss and token accuracy on all of the data.")
    add_model_and_data(parser)
    add_placement(parser, ["fp32", "bf16"], "what finetune would choose")
    parser.add_argument("--quantize", choices=FORMATS, help="else what an adapter was trained on")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    if mistake := data_mistake(options):
        parser.error(mistake)
    become_a_rank(parser, argv, 1, options.device)
    report = _evaluate(options)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        counts = f"{report['examples']:,} examples with {report['tokens']:,} tokens to learn"
        print(f"loss {report['loss']:.4f}  accuracy {report['accuracy']:.1%}  on {counts}")
    return 0


def _evaluate(options: argparse.Namespace) -> dict[str, Any]:
    import ds_accel
    from ds_models.loading import load_unmerged
    from ds_models.pretrained import Pretrained
    from ds_train._cli.dataset import load_dataset
    from ds_train._cli.loop import as_a_rank, measure
    from ds_train._cli.scoring import Scorer, default_dtype, most_tokens
    from ds_train._cli.task import DTYPES

    accelerator = ds_accel.get_accelerator()
    accelerator.expect_varied_shapes()
    with as_a_rank(), tempfile.TemporaryDirectory() as folder:
        pretrained = Pretrained(options.model, options.base)
        data = load_dataset(options, pretrained, Path(folder), datetime.now(), splits=False)
        for note in (*pretrained.notes, *data.notes):
            print(note, file=sys.stderr)
        dtype = options.dtype or default_dtype(pretrained)
        (accelerator.fast_bf16 if dtype == "bf16" else accelerator.fast_fp32)()
        quantize = options.quantize or pretrained.base_format
        model = load_unmerged(pretrained, DTYPES[dtype], quantize=quantize).to(accelerator.device())
        scorer = Scorer(model, fuses=not options.no_fuse)
        scorer.probe(model)
        loss, accuracy = measure(model, scorer.score, scorer.shares(data.examples, most_tokens()))
    if not math.isfinite(loss):
        raise DsAccelError(f"the loss is {loss}; the model's weights may be damaged")
    counts = {"examples": data.examples.summary.count, "tokens": data.examples.summary.targets}
    return {"loss": loss, "accuracy": accuracy, **counts, "dtype": dtype}
