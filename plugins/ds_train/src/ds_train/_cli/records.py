"""Reading fine-tuning data: plain text, or JSON records that hold `text` or `messages`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_accel import DsAccelError
from ds_train._cli.text import read_text

_ROLES = ("system", "developer", "user", "assistant", "tool")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    line: int
    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[Any] | None = None


class RecordError(DsAccelError):
    def __init__(self, path: Path, line: int, reason: object) -> None:
        super().__init__(f"{path}, line {line}: {reason}")


def read_data(path: Path) -> str | list[Record]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise DsAccelError(f"{path} is a table; save it as JSON Lines with text or messages")
    content = read_text(path)
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RecordError(path, line, "this is not UTF-8; save the file as UTF-8") from None
    if suffix not in (".json", ".jsonl", ".ndjson") and not _STARTS_AS_JSON.match(text):
        return text.strip()
    records = []
    for line, value in (_array if text.lstrip().startswith("[") else _lines)(path, text):
        try:
            records.append(_record(line, value))
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise RecordError(path, line, f"{half} is half of a character") from None
        except ValueError as error:
            raise RecordError(path, line, error) from None
    return records


def _lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for line, content in enumerate(text.split("\n"), start=1):
        try:
            if content.strip():
                yield line, json.loads(content)
        except (ValueError, RecursionError) as error:
            raise RecordError(path, line, _not_json(error)) from None


def _array(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RecordError(path, getattr(error, "lineno", 1), _not_json(error)) from None
    # It is valid, so a second walk can find the line of each record.
    decoder, line, counted = json.JSONDecoder(), 1, 0
    start = _after_space(text, text.index("[") + 1)
    while start < len(text) and text[start] != "]":
        line, counted = line + text.count("\n", counted, start), start
        value, end = decoder.raw_decode(text, start)
        yield line, value
        start = _after_space(text, _after_space(text, end) + 1)


def _after_space(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not JSON ({error.msg}, column {error.colno})"
    return f"this is not JSON that can be read ({error})"


def _record(line: int, value: Any) -> Record:
    if not isinstance(value, dict):
        raise ValueError('a record must be an object with "text" or "messages"')
    if value.get("messages") is not None:
        messages, tools = value["messages"], value.get("tools")
        if not isinstance(messages, list):
            raise ValueError('"messages" must be a list')
        messages = [_message(number, message) for number, message in enumerate(messages, start=1)]
        if not any(map(is_learned, messages)):
            raise ValueError("the chat has no assistant's turn to learn from")
        return Record(line, messages=messages, tools=tools or None)
    if "text" not in value:
        found = ", ".join(map(json.dumps, value)) or "nothing"
        raise ValueError(f'a record needs "text" or "messages", and this has {found}')
    if not isinstance(value["text"], str) or not value["text"].strip():
        raise ValueError('"text" must be a string that is not empty')
    return Record(line, text=value["text"])


def _message(number: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise ValueError(f'message {number} must be an object with "role" and "content"')
    if message["role"] not in _ROLES:
        roles = ", ".join(_ROLES)
        raise ValueError(f"message {number} has the role {message['role']!r}, not one of {roles}")
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f'the "weight" of message {number} must be 0 or 1')
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f'the "content" of message {number} must be text')
    # Tables written out as JSON give every message every key, and templates test for keys.
    return {key: item for key, item in message.items() if item is not None} | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def is_learned(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)
