"""Recognising what a row holds: a chat, a prompt with its completion, or a text."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from ds_models.chat import Chat, decoded, read_chat
from ds_models.records.errors import LARGEST_RECORD, NOT_UTF8, TOO_LARGE

_CHATS = ("messages", "conversations", "conversation")
_BESIDE_A_CHAT = ("system", "tools", "functions", "chat_template_kwargs")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("chatgpt", "bing", "bard", "model"), "assistant")


class Record(NamedTuple):
    text: str | None = None
    chat: Chat | None = None
    is_pair: bool = False  # a prompt and its completion, which need no chat template


class Shapes:
    def __init__(
        self, prompt: str | None = None, completion: str | None = None, system: str | None = None
    ) -> None:
        """The columns that the user has named, and a system prompt for chats that have none."""
        self._pair = _plain(prompt or "prompt"), _plain(completion or "completion")
        self.system, self.names_columns = system, bool(prompt or completion)
        self._shapes: list[tuple[str, ...]] = [self._pair]
        if not self.names_columns:
            chats = [(name,) for name in _CHATS]
            self._shapes = [*chats, self._pair, ("instruction", "output"), ("text",)]
        self.unused: dict[str, None] = {}  # in the order in which they came

    def fits(self, columns: Collection[str]) -> bool:
        return bool(self._shape(set(map(_plain, columns))))

    def record(self, row: Any) -> Record:
        """Raises ValueError."""
        if not isinstance(row, dict):
            raise ValueError('a record must be an object, with "messages" or "text" for example')
        filled = {_plain(name): value for name, value in row.items() if not _is_empty(value)}
        shape = self._shape(filled) or self._shape(set(map(_plain, row)))
        if shape is None:
            raise ValueError(self._misfit(row))
        for name in shape:
            if name not in filled:
                raise ValueError(f'"{name}" is empty')
        wanted = shape + _BESIDE_A_CHAT * (shape != ("text",))
        wanted += ("input", "history") * (shape != self._pair and len(shape) == 2)
        self.unused |= dict.fromkeys(n for n in row if _plain(n) in filled.keys() - wanted)
        fields = {name: filled[name] for name in wanted if name in filled}
        _check_text(fields)
        if shape == ("text",):
            if self.system or not isinstance(fields["text"], str):
                raise ValueError(
                    "--system is for chats" if self.system else '"text" must be a string'
                )
            return Record(text=fields["text"])
        is_pair = len(shape) == 2 and not any(isinstance(fields[name], list) for name in shape)
        messages = _pair(fields, *shape) if len(shape) == 2 else _turns(fields, *shape)
        tools = fields.get("tools") or fields.get("functions")
        chat = read_chat(messages, tools, fields.get("chat_template_kwargs"))
        self._add_system(chat, _text(fields, "system"))
        return Record(chat=chat, is_pair=is_pair and len(messages) == 2)

    def _shape(self, names: Collection[str]) -> tuple[str, ...] | None:
        return next((shape for shape in self._shapes if all(n in names for n in shape)), None)

    def _misfit(self, row: dict[str, Any]) -> str:
        found = ", ".join(_quoted(name) for name in list(row)[:30]) or "nothing"
        wanted = " and ".join(map(_quoted, self._pair))
        if self.names_columns:
            return f"a record needs the columns {wanted}, and this has {found}"
        return (
            f'a record needs "messages", "conversations", {wanted}, "instruction" and "output", or '
            f'"text", and this has {found}; name its columns with --prompt-column and '
            "--completion-column"
        )

    def _add_system(self, chat: Chat, own: str) -> None:
        first = chat.messages[0] if chat.messages else {"role": ""}
        if first["role"] not in ("system", "developer"):
            if own or self.system:
                chat.messages.insert(0, {"role": "system", "content": own or self.system})
        elif own and own != first["content"]:
            first["content"] = f"{own}\n\n{first['content']}"


def _plain(name: str) -> str:
    return name.strip().casefold()


def _quoted(name: str) -> str:
    return json.dumps(name[:60], ensure_ascii=not name.isprintable())


def _is_empty(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _check_text(fields: dict[str, Any]) -> None:
    try:
        text = json.dumps(fields, ensure_ascii=False, default=str)
        text.encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        is_byte = "\udc80" <= half <= "\udcff"
        raise ValueError(NOT_UTF8 if is_byte else f"{half!a} is half of a character") from None
    except RecursionError:
        raise ValueError("this record is nested too deeply") from None
    if len(text) > LARGEST_RECORD:
        raise ValueError(TOO_LARGE)


def _text(fields: dict[str, Any], name: str) -> str:
    """A label may be a number, and an answer may be an object."""
    value = fields.get(name, "")
    if isinstance(value, bytes | list):
        raise ValueError(f'"{name}" must be text')
    if isinstance(value, dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _pair(fields: dict[str, Any], prompt: str, completion: str) -> list[Any]:
    """Either may be a list of messages. Of those, only the completion's are learned."""
    messages: list[Any] = []
    for turn in decoded(fields.get("history", []), '"history"'):
        if not isinstance(turn, list) or len(turn) != 2:
            raise ValueError('"history" must be a list of pairs of texts')
        messages += [
            {"role": "user", "content": turn[0]},
            {"role": "assistant", "content": turn[1]},
        ]
    if isinstance(fields[prompt], list):
        messages += [
            m | {"weight": 0} if isinstance(m, dict) else m for m in _turns(fields, prompt)
        ]
    else:
        asked = "\n\n".join(filter(None, [_text(fields, prompt), _text(fields, "input")]))
        messages.append({"role": "user", "content": asked})
    if isinstance(fields[completion], list):
        return messages + _turns(fields, completion)
    return [*messages, {"role": "assistant", "content": _text(fields, completion)}]


def _turns(fields: dict[str, Any], name: str) -> list[Any]:
    turns = decoded(fields[name], f'"{name}"')
    if not isinstance(turns, list):
        raise ValueError(f'"{name}" must be a list')
    return [_from_sharegpt(decoded(turn, f'an item of "{name}"')) for turn in turns]


def _from_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, dict) or "role" in turn or not isinstance(turn.get("from"), str):
        return turn
    rest = {key: item for key, item in turn.items() if key not in ("from", "value")}
    role, value = turn["from"].lower(), turn.get("value")
    if role == "function_call":
        return rest | {"role": "assistant", "tool_calls": value}
    return rest | {"role": _SHAREGPT_ROLES.get(role, role), "content": value}
