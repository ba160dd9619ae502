"""Reading a file or a hub data set, as rows or as plain text."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_accel import DsAccelError
from ds_accel.commands import decoding
from ds_models.records.errors import LARGEST_RECORD, NOT_UTF8, TOO_LARGE, RecordError
from ds_models.records.json_values import JsonValues

IsRecord = Callable[[Collection[str]], bool]  # given the names of its columns

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_FILES = (*_JSON, *_TABLES, ".parquet", ".txt", ".md", ".xlsx", ".gz")
_HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w.-]+)(?::([^@]+))?(?:@(.+))?")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_PIECE = 100_000  # characters
_TITLE_ROWS = 10  # that may stand above a table's header


class Row(NamedTuple):
    place: str
    fields: Any


def read(source: str, is_record: IsRecord, is_table: bool = False) -> Iterator[Row | str]:
    """Either rows, or the pieces of one plain text. With `is_table` it is never plain text."""
    path = Path(source).expanduser()
    hub_name = None if os.path.lexists(path) else _HUB_NAME.fullmatch(source)
    try:
        if path.is_dir():
            yield from _data_set(source, str(path))
        elif hub_name and path.suffix.lower() not in _FILES and not path.parent.is_dir():
            yield from _data_set(source, *hub_name.groups())
        else:
            with path.open("rb") as file:
                if path.suffix.lower() == ".parquet" or file.peek(5).startswith(b"PAR1\x15"):
                    yield from _parquet(source, file)
                else:
                    yield from _text_file(source, decoding(file), is_record, is_table)
    except OSError as error:
        raise DsAccelError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeError as error:
        raise DsAccelError(f"{source} does not match its byte-order mark: {error}") from None


def _text_file(
    source: str, file: io.TextIOWrapper, is_record: IsRecord, is_table: bool
) -> Iterator[Row | str]:
    head, suffix = file.read(_PIECE), Path(source).suffix.lower()
    if "\0" in head:
        raise DsAccelError(
            f"{source} has NUL bytes, so it is not text; unpack it, or save it as UTF-8 text or CSV"
        )
    start = io.StringIO(head)

    def read_on(size: int) -> str:
        return start.read(size) or file.read(size)

    if suffix in _JSON or (suffix not in _TABLES and _STARTS_AS_JSON.match(head)):
        for line, value in JsonValues(source, read_on, is_record):
            yield Row(f"line {line}", value)
        return
    is_table |= suffix in _TABLES
    top = head.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]
    header = _find_header(top if is_table else top[:1], is_record, suffix)
    if is_table or (header and header[1] in top[0] and len(top[0]) < 200):
        read_line = functools.partial(file.readline, LARGEST_RECORD + 1)
        lines = itertools.chain(io.StringIO(head + read_line()), iter(read_line, ""))
        yield from _table(source, lines, *header or (0, max(",;\t", key=top[0].count)))
    else:
        yield from _plain_text(source, read_on)


def _find_header(lines: list[str], is_record: IsRecord, suffix: str) -> tuple[int, str] | None:
    """Its index and its delimiter. Only a tab marks a table in a file that is not named as one."""
    delimiters = {".csv": ",;\t|", ".tsv": "\t,;"}.get(suffix, "\t" if len(lines) == 1 else ",;\t")
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if is_record(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return index, delimiter
    return None


def _table(source: str, lines: Iterator[str], skipped: int, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_RECORD)
    first = next(itertools.islice(lines, skipped, None), "")
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0  # as when it was typed
    reader = csv.reader(
        itertools.chain([first], lines),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=True,
    )
    header: list[str] = []
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"its quotes do not pair up ({error}); double a quote inside a quoted cell"
            raise RecordError(
                source, place, TOO_LARGE if "limit" in str(error) else cause
            ) from None
        if not "".join(cells).strip() or cells == header:  # joined files repeat the header
            continue
        if not header:
            header, counts = cells, Counter(name.strip().casefold() for name in cells)
            if repeated := [name for name, count in counts.items() if name and count > 1]:
                raise RecordError(source, place, f"two columns are named {repeated[0]!r}")
        elif "".join(cells[len(header) :]).strip():
            cause = f"it has {len(cells)} cells under {len(header)} columns"
            raise RecordError(source, place, f"{cause}; put quotes around text with {delimiter!r}")
        else:
            yield Row(place, dict(itertools.zip_longest(header, cells[: len(header)])))


def _plain_text(source: str, read_on: Callable[[int], str]) -> Iterator[str]:
    """Tokenizers need much memory for long text. Pieces end before white space, as tokens do."""
    held, line, is_first = "", 1, True
    while more := read_on(_PIECE):
        if bad := re.search("[\0\ud800-\udfff]", more):
            line += more.count("\n", 0, bad.start())
            raise RecordError(source, f"line {line}", NOT_UTF8)
        line += more.count("\n")
        text = more.lstrip() if is_first else held + more
        is_first &= not text
        trimmed = text.rstrip()
        end = len(trimmed[: max(map(trimmed.rfind, "\n "))].rstrip()) if trimmed else 0
        end = end if len(text) - end < _PIECE else len(text)
        yield text[:end]
        held = text[end:]
    yield held.rstrip()


def _parquet(source: str, file: io.BufferedReader) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        yield from _arrow_rows(parquet.ParquetFile(file).iter_batches(256))
    except pyarrow.ArrowException as error:
        raise DsAccelError(f"{source} is not a whole Parquet file: {error}") from None


def _data_set(
    source: str, name: str, subset: str | None = None, split: str | None = None
) -> Iterator[Row]:
    import datasets

    if not os.isatty(2):
        datasets.disable_progress_bars()
    try:
        if any(Path(name, file).exists() for file in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, subset, split=split)
        if isinstance(found, dict):
            if "train" not in found and len(found) > 1:
                raise ValueError(f"it has the splits {', '.join(found)}; name one after an @")
            found = found.get("train") or next(iter(found.values()))
    except Exception as error:  # the hub and each format have their own
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise DsAccelError(f"{source} is no file, and no data set that loads: {cause}") from None
    yield from _arrow_rows(found.with_format("arrow").iter(256))


def _arrow_rows(batches: Any) -> Iterator[Row]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, start=1):
        yield Row(f"row {number}", {name: _without_nulls(cell) for name, cell in row.items()})


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
