"""`ds-accel export`: a checkpoint as safetensors, or an adapter merged into its base."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_accel import DsAccelError
from ds_train._checkpoint.folder import MANIFEST
from ds_train._cli.options import make_parser

if TYPE_CHECKING:
    from ds_train._export.layout import Layout


def main(argv: Sequence[str]) -> int:
    parser = make_parser(
        "export", "Write a checkpoint's weights as safetensors, or merge an adapter."
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a folder with a checkpoint.json, or an adapter")
    add("out", type=Path, metavar="OUT", help="the folder to write")
    add(
        "--model",
        help="a hub name or a folder that gives the tokenizer, and the configuration if the "
        "checkpoint has none; else the one that `finetune` was given",
    )
    add("--merge", action="store_true", help="write an adapter merged into its base model")
    add("--base", help="the model to merge into, in place of the one that the adapter names")
    add("--dtype", choices=["fp32", "bf16"], help="of a merged model; else its base's")
    add("--overwrite", action="store_true", help="let a merged model replace a finished one")
    add("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    if (options.dtype or options.base) and not options.merge:
        parser.error("--dtype and --base need --merge")
    if options.merge:
        layout, name = _merge(options)
    else:
        layout, name = _export(Path(options.checkpoint), options.out, options.model)
    path = options.out / layout.weights_file
    if options.json:
        print(json.dumps({"weights": str(path), "tensors": len(layout.keys), "tokenizer": name}))
    else:
        print(f"wrote {len(layout.keys):,} tensors to {path}")
        if not (layout.texts or name):
            print("the checkpoint does not describe its model; for transformers, give --model")
    return 0


def _export(folder: Path, out: Path, name: str | None) -> tuple[Layout, str | None]:
    from ds_train._checkpoint.saving import opened
    from ds_train._export.exporting import export_stored

    inner = folder / "checkpoint"  # it may name the --out of `finetune`
    is_outer = not (folder / MANIFEST).exists() and (inner / MANIFEST).exists()
    with opened(inner if is_outer else folder) as stored:
        extra, like, companions = stored.rest["extra"], None, None
        if name := name or _model_of(extra):
            like, companions = _described_by(name, extra, "export" not in stored.rest)
        return export_stored(stored, out, like, companions), name


def _described_by(name: str, extra: Any, needs_model: bool) -> tuple[Any, Any]:
    """The model without weights, if it is needed, and the files that go beside the export."""
    from ds_models import hub
    from ds_models.pretrained import Pretrained
    from ds_train._cli.companions import Companions
    from ds_train._pretrained import on_meta

    with hub.using(name):
        like = on_meta(hub.load_config(name)) if needs_model else None
        if needs_model and like is None:
            raise ValueError("transformers does not have the model that its configuration names")
    if _model_of(extra):
        return like, Companions(Pretrained(name), extra.get("stop_ids", ()))
    return like, hub.load_tokenizer(name)


def _merge(options: argparse.Namespace) -> tuple[Layout, str | None]:
    import ds_train
    from ds_models.loading import load_merged
    from ds_models.pretrained import Pretrained
    from ds_train._cli.companions import Companions
    from ds_train._cli.task import DTYPES
    from ds_train._export.folder import check_new_model, exported_weights
    from ds_train._export.layout import describe

    source, out = options.checkpoint, options.out
    check_new_model(out, options.overwrite)
    with tempfile.TemporaryDirectory() as scratch:
        is_stored = any(Path(source, inner, MANIFEST).exists() for inner in ("", "checkpoint"))
        if is_stored and not exported_weights(Path(source)):
            _export(Path(source), Path(scratch), options.model or options.base)
            source = scratch
        pretrained = Pretrained(source, options.base or options.model)
        if not pretrained.adapter:
            raise DsAccelError(f"{options.checkpoint} is not an adapter, so it needs no --merge")
        pretrained.require_floats("merged into")
        if os.path.isdir(pretrained.base) and out.exists() and out.samefile(pretrained.base):
            raise DsAccelError(f"{out} is the adapter's base, which the export would overwrite")
        model = load_merged(pretrained, DTYPES.get(options.dtype))
        ds_train.export(out, model, Companions(pretrained))
    return describe(model), pretrained.base


def _model_of(extra: Any) -> str | None:
    run = extra.get("run") if isinstance(extra, dict) else None
    return run.get("model") if isinstance(run, dict) and "max_length" in run else None
