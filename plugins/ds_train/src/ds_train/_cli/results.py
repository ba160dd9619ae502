"""The `--out` of `finetune`: who owns it, the metrics in it, and which weights end up there."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

import ds_train
from ds_accel import DsAccelError
from ds_accel.weights import WEIGHTS
from ds_train._checkpoint.folder import MANIFEST, remove_checkpoint
from ds_train._checkpoint.saving import opened
from ds_train._export.folder import check_destination, exported_weights, remove_other_kind
from ds_train._export.layout import ADAPTER_WEIGHTS
from ds_train._files import locked
from ds_train._process_group import on_rank_0

BEST, METRICS, _SCRATCH = "best", "metrics.jsonl", ".ds-accel-tokens"
_PATIENCE = 2  # seconds, for a run that was just killed to let go


class Score(NamedTuple):
    step: int
    loss: float
    accuracy: float


@contextlib.contextmanager
def owning(out: Path) -> Iterator[Callable[[], Path]]:
    """Locks the folder for this run. It yields a function that gives an empty scratch folder."""
    scratch = out / _SCRATCH

    def claim() -> None:
        if out.exists() and not out.is_dir():
            raise DsAccelError(f"--out {out} is not a folder")
        try:
            is_new = not out.exists()
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(out, exclusive=True, patience=_PATIENCE))
            stack.callback(release, is_new)
            clear()
        except TimeoutError:
            raise DsAccelError(f"another run is using --out {out}; wait, or use another") from None
        except OSError as error:
            raise DsAccelError(f"cannot write to --out {out}: {error.strerror}") from None

    def clear() -> Path:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        return scratch

    def release(is_new: bool) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            if is_new:
                out.rmdir()  # only if a failed run has left it empty

    with contextlib.ExitStack() as stack:
        on_rank_0(claim)
        yield lambda: on_rank_0(clear)


class Results:
    def __init__(self, options: argparse.Namespace, earlier: dict[str, Any] | None) -> None:
        """It raises if the export would not be allowed."""
        self._options, self._folder = options, options.save / BEST
        self._id = (earlier or {}).get("id") or on_rank_0(lambda: secrets.token_hex(8))
        self.best: Score | None = None
        self._is_stored = False  # the last step's weights need no copy
        on_rank_0(lambda: self._check_destination(earlier))

    def start(self, done: int) -> None:
        """Takes up the metrics and the best weights of the run that is resumed, if there is one."""
        options = self._options
        on_rank_0(lambda: self._trim_metrics(done))
        earlier = options.resume / BEST if done else None
        if options.keep == "best" and earlier and on_rank_0((earlier / MANIFEST).exists):
            with opened(earlier, tensors=False) as stored:
                extra = stored.rest["extra"]
            if extra["id"] == self._id and extra["score"][0] <= options.steps:
                self.best, self._is_stored = Score(*extra["score"]), True
                on_rank_0(lambda: self._copy_best(earlier))

    def remembered(self) -> dict[str, Any]:
        """For a checkpoint, so that it knows its own best weights and its own export."""
        return {"id": self._id, "out": str(self._options.out.resolve())}

    def record(self, metrics: dict[str, Any]) -> None:
        """Only rank 0 calls it. JSON has no NaN, so that is written as null."""
        finite = {
            k: v if not isinstance(v, float) or math.isfinite(v) else None
            for k, v in metrics.items()
        }
        try:
            with (self._options.out / METRICS).open("a") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise DsAccelError(
                f"cannot write {self._options.out / METRICS}: {error.strerror}"
            ) from None

    def consider(self, model: nn.Module, score: Score, extra: dict[str, Any]) -> None:
        """`model` has the trained weights that got this score."""
        keeps_last = self._options.keep == "last"
        if keeps_last or self.best is None or score.loss < self.best.loss:
            self.best, self._is_stored = score, not keeps_last and score.step < self._options.steps
            if self._is_stored:
                extra = {**extra, "score": tuple(score)}
                ds_train.save_checkpoint(
                    self._folder, model, None, extra, exclude_frozen=self._options.is_adapter
                )

    def export(self, model: nn.Module, companions: Any) -> None:
        options = self._options
        if self._is_stored:
            ds_train.load_checkpoint(self._folder, model)
        if options.overwrite:
            on_rank_0(lambda: remove_other_kind(options.out, self._weights_file()))
        ds_train.export(options.out, model, companions)
        if not self._is_stored and options.keep == "best":
            on_rank_0(lambda: remove_checkpoint(self._folder))

    def _weights_file(self) -> str:
        return ADAPTER_WEIGHTS if self._options.is_adapter else WEIGHTS

    def _check_destination(self, earlier: dict[str, Any] | None) -> None:
        options, out = self._options, self._options.out.resolve()
        found = exported_weights(out)
        check_destination(options.out, found or self._weights_file())
        is_this_runs = earlier is not None and (
            options.resume.resolve().is_relative_to(out)
            or earlier.get("out", str(out) * (options.resume == options.save)) == str(out)
        )
        if found and not options.overwrite and not (is_this_runs and found == self._weights_file()):
            raise DsAccelError(
                f"{options.out} holds a finished model; give --overwrite to replace it, or "
                "another --out"
            )

    def _trim_metrics(self, done: int) -> None:
        """The steps after the checkpoint are about to be taken again."""
        path, kept = self._options.out / METRICS, []
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            for line in path.read_text().splitlines() if done else ():
                if json.loads(line)["step"] <= done:
                    kept.append(f"{line}\n")
        path.write_text("".join(kept))

    def _copy_best(self, earlier: Path) -> None:
        if earlier.resolve() != self._folder.resolve():
            remove_checkpoint(self._folder)
            shutil.copytree(earlier, self._folder, dirs_exist_ok=True)
