"""Short runs of `finetune`, for `ds-accel check --full` and `ds-accel ops --for finetune`."""

from __future__ import annotations

import contextlib
import io
import json
import random
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ds_accel.conformance import Job, require
from ds_models.samples import Sample, samples
from ds_train._cli import finetune

_INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_WORDS = ("one", "program", "trains", "and", "serves", "fast", "on", "any", "device")


class _Outcome(NamedTuple):
    report: dict[str, Any]
    weights: dict[str, Tensor]


def jobs(folder: Path, model: str | None, tiny: bool) -> Iterator[Job]:
    draw, most = random.Random(0), 4 if tiny else 40
    for name, count in (("data", 8 if tiny else 32), ("held-out", 2)):
        texts = (" ".join(draw.choices(_WORDS, k=draw.randint(2, most))) for _ in range(count))
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    for sample in samples(folder, model, tiny):
        run = _Run(folder, sample, steps=2 if tiny else 4, keeps_weights=model is None)
        yield Job(sample.name, run, run.verify)


class _Run:
    def __init__(self, folder: Path, sample: Sample, steps: int, keeps_weights: bool) -> None:
        self._out, self._sample, self._keeps_weights = folder / "out", sample, keeps_weights
        self._arguments = [
            *("--model", sample.model, "--out", self._out, "--json", "--keep", "last"),
            *("--data", folder / "data.jsonl", "--eval-data", folder / "held-out.jsonl"),
            *("--steps", steps, "--eval-every", steps, "--lr", 2e-3, "--warmup", 0),
            *(("--quantize", sample.quantize, "--lora", 8) if sample.quantize else ()),
        ]

    def __call__(self, *more: str) -> _Outcome:
        shutil.rmtree(self._out, ignore_errors=True)
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            try:
                finetune.main([*map(str, self._arguments), *more])
            except SystemExit as stop:  # the loop catches signals, to save before it ends
                raise (KeyboardInterrupt if stop.code in _INTERRUPTED else stop) from None
        report = json.loads(printed.getvalue())
        # The default follows the kernels, but a run on the references must use the same one.
        self._arguments += ["--optimizer", report["optimizer"]]
        return _Outcome(report, _weights(self._out) if self._keeps_weights else {})

    def verify(self, ours: _Outcome) -> None:
        """Against transformers' own forward and backward passes."""
        theirs, start = self("--no-fuse"), _weights(Path(self._sample.model))
        # Adam takes a full step on a gradient that is mostly rounding, so 16 bits part widely.
        of_loss, of_change = (1e-3, 0.05) if self._sample.is_exact else (0.02, 0.5)
        for step, expected in theirs.report["held_out_loss"].items():
            loss = ours.report["held_out_loss"][step]
            problem = f"the held-out loss at step {step} is {loss:.4f}, not {expected:.4f}"
            require(abs(loss - expected) <= of_loss * expected, problem)
        for name, weight in theirs.weights.items():
            error, change = ((weight - x).norm() for x in (ours.weights[name], start.get(name, 0)))
            problem = f"{name} is off by {error / change:.0%} of what training changed"
            require(error <= of_change * change, problem)


def _weights(folder: Path) -> dict[str, Tensor]:
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: tensor.float() for file in files for name, tensor in file.items()}
