"""Checking that a template has shown all that it was given."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ds_models.chat.messages import ChatError, Message
from ds_models.chat.template import Markers

Part = tuple[str, str]  # a text, and what to call it

_WORD = re.compile(r"[^\W_]+")


def content_of(message: Message) -> str:
    content = message["content"]
    return str(content if isinstance(content, str) else content[0]["text"])


def parts_of(
    message: Message, number: int, markers: Markers | None, with_reasoning: bool = True
) -> Iterator[Part]:
    """A call's id and a result's name only link the two, so a template may leave those out."""
    where, content = f"message {number}", content_of(message)
    reasoning = message.get("reasoning", "")
    if markers and message["role"] == "assistant" and not reasoning:
        thought, content = markers.split(content)
        reasoning = markers.inside(thought)
    yield content, f"the content of {where} ({message['role']})"
    yield reasoning * with_reasoning, f"the reasoning of {where}"
    if message["role"] != "tool":
        yield message.get("name", ""), f'the "name" of {where}'
    for call in message.get("tool_calls", ()):
        function = call["function"]
        for text in (function["name"], *_texts_in(function["arguments"])):
            yield text, f"the tool_calls or function_call of {where}"


def _texts_in(value: Any) -> Iterator[str]:
    """Templates spell true, null and numbers in their own ways."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(item)


def require_shown(parts: Iterable[Part], rendered: str) -> int:
    """Returns where the last of them ends. No two parts may claim the same stretch of text."""
    furthest = 0
    for text, what in sorted(parts, key=lambda part: -len(part[0])):
        if not (text := text.strip()):
            continue
        spans = _find([text], rendered) or next(filter(None, _respelled(text, rendered)), None)
        if not spans:
            raise ChatError(f"the model's chat template would drop {what}")
        kept, done = [], 0
        for start, end in spans:
            kept += [rendered[done:start], "\0" * (end - start)]
            done = end
        rendered, furthest = "".join(kept) + rendered[done:], max(furthest, done)
    return furthest


def _respelled(text: str, rendered: str) -> Iterator[list[tuple[int, int]] | None]:
    """A template may quote a text, or change its spacing. Its words then still come in order."""
    for spelling in (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)):
        yield _find([spelling[1:-1]], rendered)
    yield _find(_WORD.findall(text), rendered)


def _find(pieces: list[str], rendered: str) -> list[tuple[int, int]] | None:
    spans, end = [], 0
    for piece in pieces:
        if (start := rendered.find(piece, end)) < 0:
            return None
        spans.append((start, end := start + len(piece)))
    return spans
