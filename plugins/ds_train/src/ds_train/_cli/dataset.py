"""From a command's options to examples that every rank can read."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ds_accel import DsAccelError
from ds_models.pretrained import Pretrained
from ds_models.records.errors import LARGEST_RECORD
from ds_train._data.corpus import WINDOW, Examples, Summary, Writer
from ds_train._data.encoding import Encoder
from ds_train._data.shapes import Shapes
from ds_train._process_group import local, on_rank_0


@dataclasses.dataclass
class Dataset:
    examples: Examples
    held_out: Examples
    stop_ids: set[int]
    notes: list[str]


def load_dataset(
    options: argparse.Namespace, model: Pretrained, folder: Path, now: datetime, splits: bool
) -> Dataset:
    """Rank 0 writes the tokens to `folder`. With `splits`, it holds some examples out."""
    wanted, other = options.max_length, vars(options).get("eval_data")
    if wanted and model.limit and wanted > model.limit:
        raise DsAccelError(f"--max-length {wanted} is more than the model's limit of {model.limit}")
    length = wanted or model.limit or LARGEST_RECORD
    window = wanted or min(length, WINDOW)
    encoder = Encoder(model.tokenizer, model.stop_ids, now)
    shapes = Shapes(options.prompt_column, options.completion_column, options.system)

    def write() -> Iterator[tuple[list[Summary], set[int], list[str]] | None]:
        writer = Writer(folder, encoder, shapes, model.words, length, window)
        yield from writer.write(options.data, "main", "held-out" if splits and not other else None)
        if other:
            yield from writer.write(other, "held-out")
        summaries, notes = [writer.summarize(name) for name in ("main", "held-out")], writer.notes
        if unused := writer.unused():
            notes.append(f"not used from the data: {', '.join(unused)}")
        if other and (shared := writer.count_shared("main", "held-out")):
            notes.append(f"{shared:,} of the examples in {other} are in {options.data} too")
        if splits and not summaries[1].count:
            notes.append("nothing distinct can be held out, so the last weights will be exported")
        yield summaries, encoder.stop_ids, notes

    progress, result = write(), None
    while result is None:
        result = on_rank_0(lambda: next(progress))
    summaries, stop_ids, notes = result
    examples, held_out = local(lambda: [Examples(folder, summary) for summary in summaries])
    return Dataset(examples, held_out, stop_ids, notes)
