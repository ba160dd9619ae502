"""`ds-accel finetune`: its arguments, and the order of its work."""

from __future__ import annotations

import argparse
import copy
import os
from collections.abc import Sequence
from pathlib import Path

from ds_accel import DsAccelError
from ds_accel.commands import become_a_rank
from ds_models.formats import FORMATS
from ds_train._checkpoint.folder import MANIFEST
from ds_train._cli.options import (
    add_model_and_data,
    add_shared,
    count,
    data_mistake,
    make_parser,
    positive,
    probability,
    shared_mistake,
)

_CHECKPOINT = "checkpoint"
_DEFAULTS = {
    "lr": "5e-5, 3e-4 for an adapter, and 20 times those for LAMB",
    "optimizer": "lean-adamw for a whole model in bf16, and adamw for the rest",
    "dtype": "bf16 if the model is stored in it and the device is fast at it, or fp32",
    "eval_every": "an epoch, up to 100 steps, or more if the held-out data is large",
    "save_every": "every few minutes",
}


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "finetune",
        "Fine-tune a pretrained language model, and export it. The checkpoint goes to "
        f"OUT/{_CHECKPOINT}, and the same command resumes from it.",
    )
    add_model_and_data(parser)
    add = parser.add_argument
    add("--eval-data", metavar="FILE", help="held-out data; else a tenth of --data, up to 64")
    add("--out", required=True, type=Path, help="the folder for from_pretrained to open")
    add("--overwrite", action="store_true", help="replace another run's model and checkpoint")
    add(
        "--keep",
        choices=["best", "last"],
        default="best",
        help="weights to export, by held-out loss",
    )
    add("--epochs", type=positive, help="passes over the data, in place of --steps; else 3")
    add("--matmul", choices=["int8"], help="multiply the layers' float weights in integers")
    add = parser.add_argument_group("LoRA").add_argument
    add("--lora", type=count, metavar="RANK", help="train and export a LoRA adapter alone")
    add("--lora-alpha", type=positive, metavar="ALPHA", help="else twice the rank")
    add("--lora-dropout", type=probability, metavar="P", help="else none")
    add(
        "--lora-targets",
        nargs="+",
        metavar="NAME",
        help="such as q_proj; else all layers and experts",
    )
    add("--quantize", choices=FORMATS, help="train it on weights in this format, in integers")
    add_shared(parser, _DEFAULTS)
    parser.set_defaults(batch_size=8)
    return parser


def _mistake(options: argparse.Namespace) -> str | None:
    if options.steps and options.epochs:
        return "give --steps or --epochs, not both"
    if options.matmul and options.no_fuse:
        return "give --matmul or --no-fuse, not both"
    for name in ("alpha", "dropout", "targets"):
        if vars(options)[f"lora_{name}"] is not None and not options.lora:
            return f"--lora-{name} needs --lora"
    return data_mistake(options)


def _complete(options: argparse.Namespace) -> None:
    if options.lora_targets:
        names = {name for given in options.lora_targets for name in given.split(",") if name}
        options.lora_targets = None if names == {"all-linear"} else sorted(names)
    if options.lora_alpha and options.lora_alpha.is_integer():
        options.lora_alpha = int(options.lora_alpha)
    options.save = options.save or options.out / _CHECKPOINT
    if options.resume and (options.resume / _CHECKPOINT / MANIFEST).exists():
        options.resume /= _CHECKPOINT  # it names an earlier --out


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    _complete(options)
    if mistake := shared_mistake(options, resumes_itself=True) or _mistake(options):
        parser.error(mistake)
    if options.save.resolve() == options.out.resolve():
        parser.error("--save must be another folder than --out")
    become_a_rank(parser, argv, options.ranks, options.device)
    _finetune(options)
    return 0


def _finetune(given: argparse.Namespace) -> None:
    import ds_accel
    from ds_models.pretrained import Pretrained
    from ds_train._cli import loop
    from ds_train._cli.language_model import LanguageModelTask
    from ds_train._cli.results import Results, owning
    from ds_train._cli.resuming import OtherRunError, earlier_run, require_same_run
    from ds_train._fuse import int8
    from ds_train._process_group import on_rank_0

    ds_accel.get_accelerator().expect_varied_shapes()
    with loop.as_a_rank(), owning(given.out) as scratch:
        model = Pretrained(given.model, given.base)
        if any(
            os.path.isdir(name) and given.out.samefile(name) for name in (model.name, model.base)
        ):
            raise DsAccelError("--out is the folder of --model, which the export would overwrite")
        if model.adapter and given.lora:
            raise DsAccelError(
                "--model is an adapter, which is trained further as it is; leave out --lora, or "
                "merge it first with ds-accel export --merge"
            )
        given.is_adapter = bool(given.lora or model.adapter)
        given.quantize = given.quantize or model.base_format
        if not given.is_adapter:
            model.require_floats("trained without --lora")
        if given.quantize and not given.is_adapter:
            raise DsAccelError("--quantize needs --lora, since quantized weights cannot be trained")
        if given.quantize:
            model.require_quantizable(given.quantize)
        if given.matmul and not model.family:
            raise DsAccelError("--matmul needs a model of a family in ds-accel models")
        int8.check(given.matmul)
        for_lamb = 20 if (given.optimizer or "").endswith("lamb") else 1
        given.lr = given.lr or (3e-4 if given.is_adapter else 5e-5) * for_lamb
        may_start_anew = given.overwrite and not given.resume
        if not given.resume and on_rank_0((given.save / MANIFEST).exists):
            given.resume = given.save
        for earlier in (earlier_run(given), None):
            options = copy.copy(given)  # the task fills in defaults, from the earlier run too
            results = Results(options, earlier)
            task = LanguageModelTask(options, model, scratch(), earlier)
            try:
                if earlier:
                    require_same_run(options, task.identity, earlier)
                break
            except OtherRunError:
                if not may_start_anew:
                    raise
        loop.run(options, task, earlier, results)
