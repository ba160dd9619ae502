"""The prompts in a file that `ds-accel generate --prompts` is given."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_accel import DsAccelError
from ds_models.chat import decoded
from ds_models.records import sources
from ds_models.records.errors import RecordError


class Prompt(NamedTuple):
    place: str
    record: dict[str, Any]  # as the file has it
    prompt: Any  # as the engine takes it


def as_asked(text: str, options: argparse.Namespace) -> Any:
    return _with_system([{"role": "user", "content": text}], options) if options.chat else text


def read(options: argparse.Namespace) -> Iterator[Prompt]:
    wanted = [_plain(options.prompt_column)] if options.prompt_column else ["messages", "prompt"]

    def is_record(columns: Collection[str]) -> bool:
        return any(_plain(column) in wanted for column in columns)

    source, pieces = options.prompts, []
    is_table = bool(options.prompt_column) and Path(source).suffix.lower() != ".txt"
    for row in sources.read(source, is_record, is_table):
        if isinstance(row, str):
            pieces.append(row)
            continue
        record = {"prompt": row.fields} if isinstance(row.fields, str) else row.fields
        try:
            yield Prompt(row.place, record, _prompt(record, wanted, options))
        except ValueError as error:
            raise RecordError(source, row.place, error) from None
    if pieces and options.prompt_column:
        raise DsAccelError(f"{source} is plain text, so it has no --prompt-column")
    lines = filter(str.strip, "".join(pieces).split("\n"))
    for number, line in enumerate(lines, start=1):
        yield Prompt(f"prompt {number}", {"prompt": line}, as_asked(line, options))


def _prompt(record: Any, wanted: list[str], options: argparse.Namespace) -> Any:
    if not isinstance(record, dict):
        raise ValueError("a record must be an object or a string")
    fields = {_plain(name): value for name, value in record.items() if value not in (None, "")}
    if (name := next((name for name in wanted if name in fields), None)) is None:
        found = ", ".join(f"{column!r:.60}" for column in list(record)[:30])
        raise ValueError(
            f'it has nothing under "{wanted[-1]}"; its columns are {found}, and --prompt-column '
            "chooses among them"
        )
    value = decoded(fields[name], '"messages"') if name == "messages" else fields[name]
    if isinstance(value, list):
        if value[1:] and isinstance(value[-1], dict) and value[-1].get("role") == "assistant":
            value = value[:-1]  # a labelled record's answer, which the model must not see
        beside = {key: fields[key] for key in ("tools", "chat_template_kwargs") if key in fields}
        return {"messages": _with_system(value, options, fields.get("system")), **beside}
    if not isinstance(value, str | int | float) or value != value:  # as pandas writes an empty cell
        raise ValueError(f'"{name}" must be text')
    if options.chat:
        return _with_system(
            [{"role": "user", "content": str(value)}], options, fields.get("system")
        )
    return str(value)


def _with_system(messages: list[Any], options: argparse.Namespace, own: Any = None) -> list[Any]:
    roles = [message.get("role") for message in messages[:1] if isinstance(message, dict)]
    system = None if roles in (["system"], ["developer"]) else own or options.system
    return [{"role": "system", "content": system}, *messages] if system else messages


def _plain(name: str) -> str:
    return name.strip().casefold()
