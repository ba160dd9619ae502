"""What a training command prints and plots. Only rank 0 speaks."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from ds_accel import DsAccelError

_BESIDE_TRAINING = ("evaluation", "saving", "export")


class Report:
    def __init__(self, options: argparse.Namespace, rank: int, heading: dict[str, Any]) -> None:
        self._options, self._speaks, self._heading = options, rank == 0, heading
        self.losses: dict[int, float] = {}
        self._accuracy: float | None = None
        for key, value in heading.items():
            self._say(f"{key:<11}{value:,}" if isinstance(value, int) else f"{key:<11}{value}")

    def steps(self, done: int) -> Iterable[int]:
        total = self._options.steps
        return tqdm(
            range(done + 1, total + 1),
            initial=done,
            total=total,
            unit="step",
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=not self._speaks,
        )

    def evaluation(self, step: int, loss: float, accuracy: float) -> None:
        self.losses[step], self._accuracy = loss, accuracy
        self._say(f"step {step:>5}  held-out loss {loss:.3f}  accuracy {accuracy:.1%}")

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
            timing = {f"{unit}_per_second": speed, "seconds": seconds, "peak_memory_bytes": peak}
            print(json.dumps({**self._heading, **results, **timing}, indent=2))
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
