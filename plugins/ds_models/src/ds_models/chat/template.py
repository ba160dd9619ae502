"""A tokenizer's chat template: rendering it, and the forms in which it may want a chat."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from ds_models.chat.messages import REASONING_KEYS, Chat, ChatError, Message
from ds_models.chat.vocabulary import Vocabulary

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_READS_REASONING = re.compile(r"""reasoning_content|[.'"](reasoning|thinking)\b""")
_RESERVED = ("chat_template", "tools", "tokenize", "add_generation_prompt", "conversation")


class Markers(NamedTuple):
    """What a template puts around reasoning."""

    open: str
    close: str

    def split(self, content: str) -> tuple[str, str]:
        """The reasoning that a turn's content starts with, markers included, and the rest."""
        thought, close, answer = content.partition(self.close)
        return (thought + close, answer) if close else ("", content)

    def inside(self, thought: str) -> str:
        return thought.strip().removeprefix(self.open).removesuffix(self.close).strip()


_MARKERS = (
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel>thought", "<channel|>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<thinking>", "</thinking>"),
    Markers("<thought>", "</thought>"),
)


class Template:
    def __init__(self, tokenizer: Any, now: datetime) -> None:
        """A template that prints the date or the time always prints `now`."""
        if not tokenizer.chat_template:
            raise ChatError(
                'the model has no chat template; use its instruct version, or give "text"'
            )
        self._tokenizer, given = tokenizer, tokenizer.chat_template
        self.source = "".join(given.values()) if isinstance(given, dict) else str(given)
        self._clock = _clock(now) if "strftime_now" in self.source else ""
        self.vocabulary = Vocabulary(tokenizer, self.source)
        self.markers = next((m for m in _MARKERS if any(s in self.source for s in m)), None)
        self._marker_tokens = self.vocabulary.controls.findall("".join(self.markers or ()))
        self.switches = [
            name for name in _THINKING_SWITCHES if re.search(rf"[\s(]{name}\b", self.source)
        ]

    def render(self, chat: Chat, count: int, prompt: bool = False) -> str:
        """The first `count` messages, and with `prompt` what asks for the assistant's turn."""
        tools = chat.tools or None
        try:
            source = self._clock + self._tokenizer.get_chat_template(None, tools)
            (text,) = self._tokenizer.apply_chat_template(
                [chat.messages[:count]],
                tools,
                chat_template=source,
                add_generation_prompt=prompt,
                tokenize=False,
                **chat.settings,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(self.vocabulary.unescape(str(error)).split())
            raise ChatError(
                f"the model's chat template refuses the chat up to message {count}: {cause!r:.300}"
            ) from None
        if "[{'type': 'text'" in text and isinstance(chat.messages[0]["content"], list):
            raise ChatError("the model's chat template would print a message's parts as a list")
        return str(text)

    def can_switch_thinking_on(self, chat: Chat) -> bool:
        return bool(self.switches) and not chat.settings.keys() & self.switches

    def forms(self, chat: Chat) -> Iterator[Chat]:
        """The chat with its control tokens escaped, and then other ways to say the same."""
        for name in chat.settings.keys() & _RESERVED:
            raise ChatError(f'"{name}" is not one of a chat template\'s settings')
        escape = self.vocabulary.escape
        chat = Chat(list(map(self._escaped, chat.messages)), *map(escape, chat[1:]))
        changes = (self._thinking_on, self._reasoning_moved, _arguments_as_text, _content_as_parts)
        seen: list[Chat] = []
        for choices in itertools.product((False, True), repeat=len(changes)):
            form = chat
            for change in itertools.compress(changes, reversed(choices)):
                form = change(form)
            if form not in seen:
                seen.append(form)
                yield form

    def _escaped(self, message: Message) -> Message:
        result: Message = self.vocabulary.escape(message)
        if message["role"] == "assistant" and "reasoning" not in message:
            result["content"] = self._with_markers(message["content"])
        elif message["role"] == "developer" and "developer" not in self.source:
            result["role"] = "system"
        return result

    def _with_markers(self, content: str) -> str:
        thought, answer = self.markers.split(content) if self.markers else ("", content)
        escape = self.vocabulary.escape
        return str(escape(thought, self._marker_tokens) + escape(answer))

    def _reasoning_moved(self, chat: Chat) -> Chat:
        """From its own key into the content, or the other way."""

        def move(message: Message) -> Message:
            if self.markers is None or message["role"] != "assistant":
                return message
            if reasoning := message.get("reasoning"):
                thought = f"{self.markers.open}\n{reasoning.strip()}\n{self.markers.close}"
                rest = {key: item for key, item in message.items() if key not in REASONING_KEYS}
                return rest | {"content": thought + message["content"]}
            thought, answer = self.markers.split(message["content"])
            if not thought or not _READS_REASONING.search(self.source):
                return message
            fields = dict.fromkeys(REASONING_KEYS, self.markers.inside(thought))
            return message | fields | {"content": answer.lstrip()}

        moved = _mapped(chat, move)
        return chat if moved == chat else self._thinking_on(moved)

    def _thinking_on(self, chat: Chat) -> Chat:
        if not self.can_switch_thinking_on(chat):
            return chat
        return chat._replace(settings=chat.settings | dict.fromkeys(self.switches, True))


def _mapped(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return chat._replace(messages=list(map(change, chat.messages)))


def _arguments_as_text(chat: Chat) -> Chat:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    def change(message: Message) -> Message:
        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(as_text, calls))} if calls else message

    return _mapped(chat, change)


def _content_as_parts(chat: Chat) -> Chat:
    return _mapped(chat, lambda m: m | {"content": [{"type": "text", "text": m["content"]}]})


def _clock(now: datetime) -> str:
    """A macro that hides transformers' function, which takes no argument for the time."""
    codes = [f"%{flag}{letter}" for letter in "aAbBdeHIjmMpSyYFTDxXcZz" for flag in ("", "-")]
    changes = "".join(f".replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(form) %}}{{{{ form{changes} }}}}{{% endmacro %}}"
