"""Walking through JSON with the standard decoder, so that memory holds one record at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ds_models.records.errors import LARGEST_RECORD, TOO_LARGE, RecordError

_SPACE = re.compile(r"\s*")
_CHUNK = 2**16


class JsonValues:
    """The records of JSON Lines, of objects in a row, of an array, or of an array in an object."""

    def __init__(
        self, source: str, read: Callable[[int], str], is_record: Callable[[Collection[str]], bool]
    ) -> None:
        self._source, self._read, self._is_record = source, read, is_record
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._next() == "{" and self._is_wrapper():
            yield from self._wrapped()
        while start := self._next():
            if start == "[":
                yield from self._array()
            else:
                yield self._line, self._value()

    def _is_wrapper(self) -> bool:
        if (found := self._peek()) is None:
            return bool(re.search(r'"\s*:\s*\[\s*\{', self._text))
        value, end = found
        is_alone = not self._text[end:].strip()
        has_rows = any(isinstance(v, list) and v and isinstance(v[0], dict) for v in value.values())
        return is_alone and has_rows and not self._is_record(value)

    def _wrapped(self) -> Iterator[tuple[int, Any]]:
        line, lists = self._line, []
        for _ in self._members("}"):
            key = self._value()
            self._expect(":")
            if self._is_record([key]):
                raise self._error(TOO_LARGE, line)
            if self._next() != "[" or not self._text[self._at + 1 :].lstrip().startswith("{"):
                self._value()
                continue
            lists.append(json.dumps(key))
            if len(lists) > 1:
                raise self._error(f"it has lists in both {' and '.join(lists)}; keep one of them")
            yield from self._array()

    def _array(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("]"):
            yield self._line, self._value()

    def _members(self, close: str) -> Iterator[None]:
        self._move(self._at + 1)
        while self._next() != close:
            yield
            if self._next() != close:
                self._expect(",")
        self._move(self._at + 1)

    def _expect(self, mark: str) -> None:
        if self._next() != mark:
            raise self._not_json(f"Expecting {mark!r}", self._at)
        self._move(self._at + 1)

    def _value(self) -> Any:
        if (found := self._peek()) is None:
            raise self._error(TOO_LARGE)
        self._move(found[1])
        return found[0]

    def _peek(self) -> tuple[Any, int] | None:
        """The next value and its end, or None if it is too large."""
        self._next()
        while True:
            try:
                return self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                ran_out = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if ran_out and held > LARGEST_RECORD:
                    return None
                if not ran_out or not self._fill(min(held, LARGEST_RECORD + 1 - held)):
                    raise self._not_json(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._error(f"this is not JSON that can be read ({error})") from None

    def _next(self) -> str:
        """The character after any white space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at > _CHUNK // 2 or not self._fill(_CHUNK):
                return self._text[self._at : self._at + 1]

    def _fill(self, size: int) -> bool:
        if more := self._read(max(size, _CHUNK)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _not_json(self, cause: str, where: int) -> RecordError:
        line, near = self._line + self._text.count("\n", self._at, where), self._text[where:][:20]
        place = f"before {near!a} on line {line}" if near else "at the end of the file"
        return self._error(f"this is not JSON ({cause.removesuffix(' at')}, {place})")

    def _error(self, reason: str, line: int | None = None) -> RecordError:
        return RecordError(self._source, f"line {line or self._line}", reason)
