"""Held-out loss and traffic of each optimizer of `ds-accel train`, with 2 ranks."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys

from matplotlib.figure import Figure

FAMILIES = {"adamw": ["onebit-adam", "zero-one-adam"], "lamb": ["onebit-lamb"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("--plot", metavar="FILE")
    options, others = parser.parse_known_args()
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, plain in zip(figure.subplots(1, 2, sharey=True), FAMILIES, strict=True):
        finals = {}
        for name in (plain, *FAMILIES[plain]):
            command = ["-m", "ds_accel", "train", "--ranks", "2", "--json", "--optimizer", name]
            done = subprocess.run(
                [sys.executable, *command, *others], capture_output=True, check=True
            )
            report = json.loads(done.stdout)
            steps, losses = zip(*list(report["held_out_loss"].items())[1:], strict=True)
            finals[name] = losses[-1]
            saving = report.get("bytes_uncompressed", 1) / report.get("bytes_sent", 1)
            gap = finals[name] / finals[plain] - 1
            print(f"{name:<14} loss {finals[name]:.3f} ({gap:+.1%})  {saving:.1f}x less traffic")
            axes.plot(list(map(int, steps)), losses, "o-", label=name)
        axes.set(xlabel="step", ylabel="held-out loss")
        axes.grid(alpha=0.3)
        axes.legend()
    if options.plot:
        figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
