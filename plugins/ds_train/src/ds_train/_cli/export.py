"""`ds-accel export`: a checkpoint as safetensors, without building its model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_train._checkpoint_folder import MANIFEST
from ds_train._cli.options import make_parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser("export", "Write a checkpoint's weights as safetensors.")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder with a checkpoint.json")
    add("out", type=Path, metavar="OUT", help="the folder to write")
    add(
        "--model",
        help="a hub name or a folder that gives the tokenizer, and the configuration if the "
        "checkpoint has none; else the one that `finetune` was given",
    )
    add("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    from ds_train._checkpoint import opened
    from ds_train._cli import hub
    from ds_train._export import export_stored

    inner = options.checkpoint / "checkpoint"  # it may name the --out of `finetune`
    is_outer = not (options.checkpoint / MANIFEST).exists() and (inner / MANIFEST).exists()
    with opened(inner if is_outer else options.checkpoint) as stored:
        name = options.model or _model_of(stored.rest["extra"])
        tokenizer = hub.load_tokenizer(name) if name else None
        is_described = "export" in stored.rest
        like = hub.meta_model_like(name) if name and not is_described else None
        layout = export_stored(stored, options.out, like, tokenizer)
    path = options.out / layout.weights_file
    if options.json:
        print(json.dumps({"weights": str(path), "tensors": len(layout.keys), "tokenizer": name}))
    else:
        print(f"wrote {len(layout.keys):,} tensors to {path}")
        if not (is_described or name):
            print("the checkpoint does not describe its model; for transformers, give --model")
    return 0


def _model_of(extra: Any) -> str | None:
    run = extra.get("run") if isinstance(extra, dict) else None
    return run.get("model") if isinstance(run, dict) and "max_length" in run else None
