"""What a training command prints and plots. Only rank 0 speaks."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from ds_accel import DsAccelError
from ds_train._cli.results import Score

_SECONDS_BETWEEN_LINES = 30
_BESIDE_TRAINING = ("evaluation", "saving", "export")


class Report:
    def __init__(self, options: argparse.Namespace, rank: int, heading: dict[str, Any]) -> None:
        self._options, self._speaks, self._heading = options, rank == 0, heading
        self.losses: dict[int, float] = {}
        self._accuracy: float | None = None
        self._recent: list[float] = []  # training losses since the last evaluation
        self._results: dict[str, Any] = {"training_loss": {}, "skipped_steps": 0}
        self._bar: Any = None
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        for key, value in heading.items():
            self._say(f"{key:<11}{value:,}" if isinstance(value, int) else f"{key:<11}{value}")

    def steps(self, done: int) -> Iterable[int]:
        total = self._options.steps
        steps: Iterable[int] = range(done + 1, total + 1)
        if self._speaks and sys.stderr.isatty():
            steps = self._bar = tqdm(steps, initial=done, total=total, unit="step", leave=False)
        return steps

    def training(self, step: int, loss: float) -> None:
        """A log gets a plain line now and then, in place of the bar."""
        self._recent += [loss] * math.isfinite(loss)
        if self._bar is not None:
            self._bar.set_postfix_str(f"training loss {loss:.3f}", refresh=False)
        elif time.monotonic() > self._next_line or step == self._options.steps:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.note(f"step {step}/{self._options.steps}, training loss {loss:.3f}")

    def evaluation(self, step: int, score: Score | None) -> None:
        parts = []
        if score:
            self.losses[step], self._accuracy = score.loss, score.accuracy
            parts += [f"held-out loss {score.loss:.3f}", f"accuracy {score.accuracy:.1%}"]
        if self._recent:
            mean = self._results["training_loss"][step] = statistics.fmean(self._recent)
            parts.append(f"training loss {mean:.3f}")
            self._recent.clear()
        if parts:
            self._say("  ".join([f"step {step:>5}", *parts]))

    def skipped(self, count: int) -> None:
        self._results["skipped_steps"] = count
        steps = f"{count:,} of {self._options.steps:,} steps"
        self.note(f"{steps} were skipped, since their gradients were not finite")

    def exported(self, score: Score | None) -> None:
        options = self._options
        self._results["exported_step"] = score.step if score else options.steps
        if score:
            before = self.losses[min(self.losses)]
            change = f"held-out loss {before:.3f} before, {score.loss:.3f} after"
            self._say(f"{change}, with the weights of step {score.step}")
            if score.loss > before:
                self.note("training has made the held-out loss worse; lower --lr, or add data")
        what = f"the {'adapter' if options.is_adapter else 'model'} is in {options.out}"
        self.note(f"{what}; {options.save} is needed only to resume training")

    def note(self, line: str) -> None:
        """On stderr, so that it shows beside JSON too."""
        if self._speaks:
            tqdm.write(line, file=sys.stderr)

    def traffic(self, sent: int, uncompressed: int) -> None:
        self._heading.update(bytes_sent=sent, bytes_uncompressed=uncompressed)
        if sent:
            comparison = f"an fp32 all-reduce would send {uncompressed / sent:.1f} times as much"
            self._say(f"{sent / 1e6:,.1f} MB sent by each rank; {comparison}")

    def finish(self, unit: str, count: int, seconds: dict[str, float], peak: int | None) -> None:
        training = sum(t for name, t in seconds.items() if name not in _BESIDE_TRAINING)
        speed = count / training if count else 0
        memory = f", peak memory {peak / 2**20:,.0f} MiB on a rank" if peak else ""
        self._say(f"{speed:,.0f} {unit} per second{memory}")
        for name, spent in sorted(seconds.items(), key=lambda item: -item[1]):
            self._say(f"  {name:<11}{spent:7.2f} s {spent / sum(seconds.values()):6.1%}")
        if self._speaks and self._options.json:
            results = {"held_out_loss": self.losses, "held_out_accuracy": self._accuracy}
            results |= {"dtype": self._options.dtype, "optimizer": self._options.optimizer}
            timing = {f"{unit}_per_second": speed, "seconds": seconds, "peak_memory_bytes": peak}
            print(json.dumps({**self._heading, **results, **self._results, **timing}, indent=2))
        if self._speaks and self._options.plot:
            self._plot()

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(list(self.losses), list(self.losses.values()), "o-")
        axes.set(xlabel="step", ylabel="held-out loss", title=self._heading["setup"])
        axes.grid(alpha=0.3)
        try:
            figure.savefig(self._options.plot)
        except OSError as error:
            raise DsAccelError(f"cannot write {self._options.plot}: {error.strerror}") from None

    def _say(self, line: str) -> None:
        if self._speaks and not self._options.json:
            tqdm.write(line)
            sys.stdout.flush()
