"""Reading a reply's reasoning, content and tool calls as its tokens arrive.

transformers' response parser does the reading. Few tokenizers bring a template for it, so the
others get the first of the usual forms that reads back a call which their chat template wrote.
"""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, NamedTuple

from ds_models.chat.format import ChatFormat
from ds_models.chat.messages import REASONING_KEYS, ChatError, read_chat

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_CALL_FORMS: list[dict[str, Any]] = [
    {"open": "<tool_call>", "close": "</tool_call>", "transform": _WHOLE},
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</param"},
    },
    {
        "open_pattern": r'\A\s*(<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters": ',
        "close_pattern": r"\}\s*\Z",
    },
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
    },
    {"open": "[TOOL_CALLS]", "transform": _EACH, "transform_each": True},
]
_PROBE: dict[str, Any] = {"name": "look_up", "arguments": {"word": "two\nlines", "page": 7}}
_TYPES = {"word": {"type": "string"}, "page": {"type": "integer"}}


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class Piece(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


class Reply:
    """White space around the reasoning and the content is the template's, and is left out."""

    def __init__(self, parser: Any = None) -> None:
        """Without a parser, all of the text is content."""
        self._parser, self._unparsed = parser, ""
        self._spaces: dict[str, str] = {}  # held back, for each part that has begun
        self.is_calling = False

    def add(self, token: int | None, text: str, is_last: bool) -> Piece:
        """`text` is what the token adds to the plain text. An end token is given as None."""
        if self._parser is None:
            return Piece(content=text)
        try:
            events = self._parser.feed([] if token is None else [token])
            return self._piece(events + self._parser.finalize()[1] if is_last else events)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._parser = None  # a call that is malformed or cut short stays text
            return Piece(content=self._unparsed + text)

    def _piece(self, events: list[dict[str, Any]]) -> Piece:
        texts, calls = {"reasoning": "", "content": ""}, list[Call]()
        for event in events:
            part = "reasoning" if event["field"] in REASONING_KEYS else event["field"]
            if part != "tool_calls":
                if event["type"] == "region_chunk" and part in texts:
                    texts[part] += self._trimmed(part, event["text"])
            elif event["type"] == "region_close":
                found = event["value"]
                calls += map(call_of, found if isinstance(found, list) else [found])
                self._unparsed = ""
            else:
                self.is_calling = True
                self._unparsed += event.get("text", "")
        return Piece(texts["reasoning"], texts["content"], tuple(calls))

    def _trimmed(self, part: str, text: str) -> str:
        text = self._spaces[part] + text if part in self._spaces else text.lstrip()
        if text:
            self._spaces[part] = text[len(text.rstrip()) :]
        return text.rstrip()


def call_of(value: Any) -> Call:
    name, arguments = value["function"]["name"], value["function"]["arguments"]
    if not isinstance(name, str):
        raise TypeError("a call's name is text")
    is_text = isinstance(arguments, str)
    return Call(name, arguments if is_text else json.dumps(arguments, ensure_ascii=False))


class ReplyFormat:
    def __init__(self, tokenizer: Any, chats: ChatFormat) -> None:
        self._tokenizer, self._markers = tokenizer, chats.markers
        self._own: Any = getattr(tokenizer, "response_template", None)
        self._calls = None if self._own else self._probe(chats)
        self.reads_calls = "tool_calls" in self._own["fields"] if self._own else bool(self._calls)

    def reply(self, prompt: list[int], tools: list[dict[str, Any]]) -> Reply:
        """Without tools, what looks like a call is content."""
        if not self._own:
            return self._reply(prompt, tools, self._calls if tools else None)
        fields = {k: v for k, v in self._own["fields"].items() if tools or k != "tool_calls"}
        return self._parsing({**self._own, "fields": fields}, prompt, tools)

    def _reply(self, prompt: list[int], tools: list[dict[str, Any]], calls: Any) -> Reply:
        fields: dict[str, Any] = {"content": {}}
        if calls:
            fields["tool_calls"] = {"content": "json", "transform": _NAMED, "repeats": True} | calls
        begun = ""
        if markers := self._markers:
            opening = rf"\A\s*{re.escape(markers.open)}"
            fields["reasoning_content"] = {"open_pattern": opening, "close": markers.close}
            if self._tokenizer.decode(prompt[-16:]).rstrip().endswith(markers.open):
                begun = markers.open
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        return self._parsing(template, begun, tools) if len(fields) > 1 else Reply()

    def _parsing(self, template: Any, prefix: str | list[int], tools: Any) -> Reply:
        """By ids, so that a control token which the model only spells stays text."""
        make = self._tokenizer.get_response_parser
        return Reply(make(template, prefix=prefix, tools=tools, token_ids=True))

    def _probe(self, chats: ChatFormat) -> dict[str, Any] | None:
        schema = {"type": "object", "properties": _TYPES}
        tool = {"name": _PROBE["name"], "description": "Finds a word", "parameters": schema}
        answer = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, **_PROBE}]}
        chat = read_chat([{"role": "user", "content": "Find it"}, answer], [tool])
        with contextlib.suppress(ChatError):  # many templates have no tools
            ((ids, written),), _ = chats.encode(chat, 10**5)
            tokens = [token for token in written if token is not None][:-1]
            prompt = ids[: len(ids) - len(tokens)]
            for form in _CALL_FORMS:
                reply = self._reply(prompt, chat.tools, form)
                pieces = [reply.add(token, "", False) for token in tokens]
                pieces.append(reply.add(None, "", True))
                calls = [call for piece in pieces for call in piece.calls]
                if calls == [call_of({"function": _PROBE})]:
                    return form
        return None
