"""A bar chart of runs that `decoders.py --save` wrote. Each file's name is its row's title."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PHASES = ("prefill", "decoding")
ENGINES = {"llama.cpp": -0.2, "ds-accel": 0.2}  # and where their bars stand


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--plot", required=True, metavar="FILE")
    options = parser.parse_args()
    figure = Figure(figsize=(8, 2.8 * len(options.runs)), layout="constrained")
    grid = figure.subplots(len(options.runs), len(PHASES), squeeze=False, sharey="col")
    for path, row in zip(options.runs, grid, strict=True):
        results = json.loads(path.read_text())
        formats = list(dict.fromkeys(weights for weights, *_ in results))
        for index, (phase, axes) in enumerate(zip(PHASES, row, strict=True)):
            for engine, offset in ENGINES.items():
                own = [(w, speeds[index]) for w, name, *speeds in results if engine in name]
                best = [max(speed for w, speed in own if w == weights) for weights in formats]
                places = [place + offset for place in range(len(formats))]
                axes.bar_label(axes.bar(places, best, 0.4, label=engine), fmt="%.0f")
            axes.set_xticks(range(len(formats)), formats)
            axes.set(title=f"{path.stem}: {phase}", ylabel="tokens a second")
            axes.margins(y=0.12)
    grid[0][1].legend()
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
