"""Finding one assistant's turn: the prompt that the model meets, and all that it then writes."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ds_models.chat.coverage import content_of, parts_of, require_shown
from ds_models.chat.messages import Chat, ChatError, Message
from ds_models.chat.template import Template

_LONGEST_HEADER = 100  # characters that a template may add only to prompt for a turn


class Turn(NamedTuple):
    prompt: str
    body: str
    stop: str  # the token that ends it


def shared_length(first: str, second: str) -> int:
    """Of their common start."""
    if second.startswith(first):
        return len(first)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


class TurnFinder:
    def __init__(self, template: Template, stops: Sequence[str]) -> None:
        """`stops` are the tokens at which the model is known to stop, its end-of-text first."""
        self._template, self._stops, self._vocabulary = template, stops, template.vocabulary

    def find(self, chat: Chat, index: int, prompt: str) -> Turn:
        """It compares `prompt` with the chat as it is rendered when this turn is the last."""
        message, markers = chat.messages[index], self._template.markers
        opener = ""
        if markers:
            start, end = map(re.escape, markers)
            found = re.search(rf"({start}\s*)?({end}\s*)?\Z", prompt[-_LONGEST_HEADER:])
            opener = found[0] if found else ""
        header = prompt.removesuffix(opener)
        rendered = self._template.render(chat, index + 1)
        written = rendered[self._start(header, rendered, chat.messages[: index + 1]) :]
        opener, written = self._reconcile(chat, message, opener, written)
        for call in message.get("tool_calls", ()):
            # An object must not come out in Python's notation, nor its text in quotes.
            given = call["function"]["arguments"]
            if given not in written if isinstance(given, str) else given and repr(given) in written:
                raise ChatError("the model's chat template would not show the arguments as JSON")
        shown = require_shown(parts_of(message, index + 1, markers), written)
        return Turn(header + opener, *self._split_at_stop(prompt, written, shown, message))

    def _start(self, header: str, rendered: str, messages: list[Message]) -> int:
        shared = shared_length(header, rendered)
        if shared == len(header):
            return shared
        # If earlier messages have been rewritten, the turn follows what is left of the header.
        lengths = range(1, len(header) - shared + 1)
        kept = bisect.bisect(lengths, False, key=lambda n: rendered.find(header[-n:], shared) < 0)
        anchor = header[len(header) - kept :]
        asked = "".join(content_of(message).strip()[-40:] for message in messages[-2:-1])
        if self._vocabulary.controls.search(anchor) or (asked and asked in anchor):
            return rendered.find(anchor, shared) + kept
        if len(lengths) > _LONGEST_HEADER:
            raise ChatError(
                f"the model's chat template shows message {len(messages)} after other text than "
                "its own prompt"
            )
        own = rendered.rfind(content_of(messages[-1]).strip())
        return min(shared, own) if own >= 0 else shared

    def _reconcile(
        self, chat: Chat, message: Message, opener: str, written: str
    ) -> tuple[str, str]:
        """Makes the turn's reasoning follow on from the markers with which the prompt ends."""
        if not (markers := self._template.markers):
            return opener, written
        own = markers.split(content_of(message))[0].lstrip()
        if own and written.startswith(markers.open + own):  # the template has opened it too
            written = markers.open + written[len(markers.open) :].removeprefix(markers.open)
        thought, answer = markers.split(written)
        if own and not markers.inside(thought) and answer.lstrip().startswith(own):
            raise ChatError("the model's chat template would repeat the reasoning's markers")
        if markers.inside(own) and not markers.inside(thought):  # the template has cut it out
            thought = markers.open + own.removeprefix(markers.open)
            written = thought + answer
        if written.startswith(opener):
            return opener, written.removeprefix(opener)
        if markers.close not in opener:
            space = opener.removeprefix(markers.open)
            inside = thought.lstrip().removeprefix(markers.open).removeprefix(space)
            return opener, (inside or markers.close) + answer
        if not markers.inside(thought):
            return opener, answer
        # The prompt rules reasoning out, so the model meets this turn only with thinking on.
        if self._template.can_switch_thinking_on(chat):
            raise ChatError("the model's chat template has thinking switched off")
        return "", written

    def _split_at_stop(
        self, prompt: str, written: str, shown: int, message: Message
    ) -> tuple[str, str]:
        """`shown` is where the message's own text ends."""
        controls = self._vocabulary.controls
        closing = list(controls.finditer(written, shown))
        if known := next((token for token in closing if token[0] in self._stops), None):
            return written[: known.start()], known[0]

        # Some models stop by writing the header of the next role.
        headers = [stop for stop in self._stops if stop in self._template.source]
        if met := [token for token in controls.findall(prompt) if token in headers]:
            others = [stop for stop in headers if stop != met[0] and message.get("tool_calls")]
            return written, (others or met)[0]

        # A base model does not know its template's closing token. That is the last special one,
        # unless the template goes on to prompt for another turn.
        markers = "".join(self._template.markers or ())
        closing = [t for t in closing if t[0] in self._vocabulary.special and t[0] not in markers]
        prompted = len(written) - shared_length(written[::-1], prompt[::-1])
        if closing:
            token = next((token for token in closing if token.start() >= prompted), closing[-1])
            if token.start() >= prompted or not written[token.end() :].strip():
                return written[: token.start()], token[0]
        if not self._stops:
            raise ChatError("neither the chat template nor the tokenizer has a token to end a turn")
        return written, self._stops[0]
