"""Tokens on disk. One process writes them, and every rank maps them into memory."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import zlib
from array import array
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ds_accel import DsAccelError
from ds_models.records import sources
from ds_models.records.errors import RecordError
from ds_train._data.encoding import Encoder
from ds_train._data.packing import IGNORED, TokenSequence, sequence_of
from ds_train._data.shapes import Shapes

WINDOW = 1024  # tokens of plain text in an example, by default
_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 64
_TOKENS = "tokens"


@dataclasses.dataclass
class Summary:
    """Of one set of examples. It is small enough to send to the other ranks."""

    name: str
    count: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    checksum: int = 0


class Examples:
    """An example is a record, which may take several sequences, or a window of plain text."""

    def __init__(self, folder: Path, summary: Summary) -> None:
        self.summary, name = summary, summary.name
        self._tokens = np.memmap(folder / _TOKENS, np.int32, "r").reshape(-1, 2)
        self._bounds = np.load(folder / f"{name}-bounds.npy", "r")
        self._members = np.load(folder / f"{name}-members.npy", "r")

    def sequences(self, numbers: Iterable[int]) -> list[TokenSequence]:
        return [
            self._tokens[start:end]
            for number in numbers
            for start, end in self._bounds[slice(*self._members[number])]
        ]


class Writer:
    """A record has at most `length` tokens, and plain text is split into `window`s."""

    def __init__(
        self, folder: Path, encoder: Encoder, shapes: Shapes, words: int, length: int, window: int
    ) -> None:
        self._folder, self._encoder, self._shapes = folder, encoder, shapes
        self._words, self._length, self._window, self._written = words, length, window, 0
        self._bounds = array("q")  # each sequence's start and end
        self._firsts = array("q", [0])  # each example's first sequence, and then the end
        self._keys, self._targets = array("Q"), array("q")  # of each example
        self.notes: list[str] = []
        self._selected: dict[str, Any] = {}

    def write(self, source: str, name: str, held_out: str | None = None) -> Iterator[None]:
        """The examples are called `name`, but for some that are `held_out` under that name.

        It yields now and then, so that waiting ranks do not time out.
        """
        first = len(self._keys)
        items = sources.read(source, self._shapes.fits, self._shapes.names_columns)
        head: Any = next(items, "")
        rest: Any = itertools.chain([head], items)
        with _naming_failures(self._folder), (self._folder / _TOKENS).open("ab") as file:
            if isinstance(head, str):
                if self._shapes.system:
                    raise DsAccelError(f"{source} is plain text, and --system is for chats")
                self.notes.append(f"{source} is read as plain text")
                kept = yield from self._write_text(file, rest, bool(held_out))
                parts = np.split(np.arange(len(self._keys) - first), [kept])
            else:
                yield from self._write_records(file, source, rest)
                keys = np.array(self._keys)[first:]
                parts = split(keys) if held_out else [np.arange(len(keys))]
        if len(self._keys) == first:
            raise DsAccelError("; ".join([f"{source} has nothing to learn from", *self.notes]))
        for key, part in zip(filter(None, (name, held_out)), parts, strict=False):
            self._selected[key] = part + first

    def summarize(self, name: str) -> Summary:
        """Writes the index of a set of examples."""
        numbers = self._selected.get(name, np.arange(0))
        bounds, firsts = np.array(self._bounds).reshape(-1, 2), np.array(self._firsts)
        with _naming_failures(self._folder):
            np.save(self._folder / f"{name}-bounds.npy", bounds)
            members = np.stack([firsts[numbers], firsts[numbers + 1]], 1)
            np.save(self._folder / f"{name}-members.npy", members)
        lengths = bounds[:, 1] - bounds[:, 0]
        return Summary(
            name,
            count=len(numbers),
            tokens=int(np.add.reduceat(lengths, firsts[:-1])[numbers].sum()),
            targets=int(np.array(self._targets)[numbers].sum()),
            longest=int(np.maximum.reduceat(lengths, firsts[:-1])[numbers].max(initial=0)),
            checksum=zlib.crc32(np.array(self._keys)[numbers].data),
        )

    def count_shared(self, first: str, second: str) -> int:
        """How many examples of the second set are also in the first."""
        keys = np.array(self._keys)
        return int(np.isin(keys[self._selected[second]], keys[self._selected[first]]).sum())

    def unused(self) -> list[str]:
        keys = [f"{key} in messages" for key in sorted(self._encoder.unused)]
        names = [name or "(no name)" for name in self._shapes.unused] + keys
        return [json.dumps(n[:60], ensure_ascii=not n.isprintable()) for n in names[:30]]

    def _write_records(
        self, file: IO[bytes], source: str, rows: Iterable[sources.Row]
    ) -> Iterator[None]:
        count = cut = lost = 0
        for count, (place, fields) in enumerate(rows, start=1):
            try:
                sequences, is_cut = self._encoder.encode(self._shapes.record(fields), self._length)
                self._add(file, sequences)
            except ValueError as error:
                raise RecordError(source, place, error) from None
            cut, lost = cut + is_cut, lost + (not sequences)
            if count % 1000 == 0:
                yield
        if cut:
            note = f"{cut:,} of {count:,} examples were cut to --max-length {self._length}"
            dropped = f"; {lost:,} of them had nothing left to learn, and are left out"
            self.notes.append(f"{source}: {note}{dropped * bool(lost)}")

    def _write_text(
        self, file: IO[bytes], pieces: Iterable[str], holds_out: bool
    ) -> Generator[None, None, int]:
        """Its end is held out. Returns the number of windows before that."""
        path, count, window = self._folder / "text", 0, self._window
        with path.open("wb") as flat:
            for piece in filter(None, pieces):
                tokens = np.array(self._encoder.tokens_of(piece, not count), dtype=np.int32)
                count += flat.write(tokens.data) // tokens.itemsize
                yield
        held = min(count // _HELD_OUT_SHARE, _MOST_HELD_OUT * (window - 1)) * holds_out
        middle = count - held if held > 1 else count
        # Windows overlap by one token, so that each is predicted once.
        starts = range(0, middle - 1, window - 1), range(middle, count - 1, window - 1)
        for firsts, end in zip(starts, (middle, count), strict=True):
            for first in firsts:
                tokens = np.fromfile(path, np.int32, min(window, end - first), offset=4 * first)
                try:
                    self._add(file, [sequence_of(tokens[:-1], tokens[1:])])
                except ValueError as error:
                    raise DsAccelError(str(error)) from None
        path.unlink()
        return len(starts[0])

    def _add(self, file: IO[bytes], sequences: list[TokenSequence]) -> None:
        if not sequences:
            return
        tokens = np.ascontiguousarray(np.concatenate(sequences))
        if (highest := int(tokens.max())) >= self._words:
            token = self._encoder.tokenizer.convert_ids_to_tokens(highest)
            raise ValueError(f"the tokenizer gives {token!r}, which the model does not have")
        file.write(tokens.data)
        for sequence in sequences:
            self._bounds.extend([self._written, self._written + len(sequence)])
            self._written += len(sequence)
        self._firsts.append(len(self._bounds) // 2)
        self._keys.append(int.from_bytes(hashlib.blake2b(tokens.data, digest_size=8).digest()))
        self._targets.append(int((tokens[:, 1] != IGNORED).sum()))


def split(keys: Any) -> list[Any]:
    """The indices to train on, and those to hold out. Equal keys stay on one side.

    Files are often sorted, so the sample is random. It takes records without copies if it can.
    """
    order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0)).numpy()
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    wanted = min(max(1, len(keys) // _HELD_OUT_SHARE), _MOST_HELD_OUT)
    held: set[int] = set()
    total = 0
    for group in groups[order][np.argsort(sizes[groups[order]], kind="stable")]:
        if group in held:
            continue
        if len(held) + 1 == len(sizes) or (held and total + sizes[group] > wanted):
            break
        held.add(group)
        total += sizes[group]
    is_held = np.isin(groups[order], list(held))
    return [order[~is_held], order[is_held]]


@contextlib.contextmanager
def _naming_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DsAccelError(f"cannot write the tokens to {folder}: {error.strerror}") from None
