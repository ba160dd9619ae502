"""Checking a chat, and giving it the one form that templates expect."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KNOWN_KEYS = frozenset(
    {"role", "content", "weight", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}
)
_MEDIA_KEYS = ("audio", "image", "images", "video", "videos")


class ChatError(ValueError):
    """The chat is malformed, or the template cannot show all of it."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    settings: dict[str, Any]  # the template's own variables, such as enable_thinking


def read_chat(messages: Any, tools: Any = None, settings: Any = None) -> Chat:
    """Any of the three may be JSON text, as in a table."""
    messages, settings = decoded(messages, '"messages"'), decoded(settings or {}, "the settings")
    if not isinstance(messages, list):
        raise ChatError('"messages" must be a list')
    if not isinstance(settings, dict):
        raise ChatError("the chat template's settings must be an object")
    checked = [_message(item, f"message {n}") for n, item in enumerate(messages, start=1)]
    return Chat(checked, _functions(tools, '"tools"'), _without_nulls(settings))


def is_answer(message: Message) -> bool:
    """Whether the model writes it. One of weight 0 is only context."""
    return bool(message["role"] == "assistant" and message.get("weight", 1) != 0)


def decoded(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        result = json.loads(value)
        json.dumps(result, ensure_ascii=False).encode()  # an escape may be half of a character
    except (ValueError, RecursionError) as error:
        raise ChatError(f"{what} is text, but not valid JSON ({error})") from None
    return result


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Tables written out as JSON give every message every key, and templates test for keys."""
    return {key: value for key, value in fields.items() if value not in (None, [])}


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict) or "role" not in given:
        raise ChatError(f'{what} must be an object with "role" and "content"')
    message = _without_nulls(given)
    role = str(given["role"]).strip().lower()
    role = message["role"] = "tool" if role == "function" else role
    if role not in ROLES:
        raise ChatError(f"{what} has the role {role!r:.60}, not one of {', '.join(ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise ChatError(f'the "weight" of {what} must be 0 or 1')
    for key in message.keys() & _MEDIA_KEYS:
        raise ChatError(f'{what} has "{key}", and only text is supported')

    calls = _functions(message.pop("tool_calls", None), f'the "tool_calls" of {what}')
    calls += _functions(message.pop("function_call", None), f'the "function_call" of {what}')
    if calls:
        message["tool_calls"] = [_with_arguments(call, what) for call in calls]
    texts, thoughts = _parts(message.get("content"), role, what)
    texts += [message.pop("refusal")] if "refusal" in message else []
    thoughts += [message.pop(key) for key in REASONING_KEYS if key in message]
    if not all(isinstance(text, str) for text in [*texts, *thoughts, message.get("name", "")]):
        raise ChatError(f'the "content", reasoning and "name" of {what} must be text')
    if reasoning := "\n".join(dict.fromkeys(text for text in thoughts if text.strip())):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)  # templates differ in which they read
    if not (texts or calls or reasoning):
        raise ChatError(f'the "content" of {what} must be text')
    if role != "assistant" and (calls or reasoning):
        raise ChatError(f"{what} has tool calls or reasoning, but is not the assistant's")
    return message | {"content": "".join(texts)}


def _parts(content: Any, role: str, what: str) -> tuple[list[Any], list[Any]]:
    """Its texts, and its reasoning."""
    parts = content if isinstance(content, list) else [content] * (content is not None)
    kinds = [part.get("type", "text") if isinstance(part, dict) else None for part in parts]
    is_text = all(isinstance(part, dict) and "text" in part for part in parts)
    if role == "tool" and not isinstance(content, str) and not is_text:
        return [json.dumps(content, ensure_ascii=False)], []
    texts, thoughts = [], []
    for part, kind in zip(parts, kinds, strict=True):
        if kind in ("thinking", "reasoning"):
            thoughts.append(part.get(kind) or part.get("text"))
        elif kind in (None, "text", "input_text", "output_text"):
            texts.append(part.get("text") if kind else part)
        else:
            raise ChatError(f"{what} has a part of type {kind!r:.60}, and only text is supported")
    return texts, thoughts


def _functions(given: Any, what: str) -> list[dict[str, Any]]:
    """Tools and calls alike, each as {"type": "function", "function": {"name": ...}}."""
    items = decoded(given or [], what) or []
    found = []
    for item in items if isinstance(items, list) else [items]:
        entry = decoded(item, what)
        entry = _without_nulls(entry) if isinstance(entry, dict) else {}
        if "function" not in entry:
            outer = {key: entry.pop(key) for key in ("id", "type") if key in entry}
            entry = {**outer, "function": entry}
        function = entry["function"]
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ChatError(f'each of {what} must be a function with a "name"')
        if "parameters" in function:
            schema = decoded(function["parameters"], f'the "parameters" in {what}')
            entry["function"] = {**function, "parameters": schema}
        found.append({"type": "function", **entry})
    return found


def _with_arguments(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = dict(call["function"])
    given = function.get("arguments") or function.pop("parameters", None) or {}
    arguments = decoded(given, f'the "arguments" in {what}')
    if not isinstance(arguments, dict):
        raise ChatError(f'the "arguments" in {what} must be an object')
    return {**call, "function": {**function, "arguments": arguments}}
