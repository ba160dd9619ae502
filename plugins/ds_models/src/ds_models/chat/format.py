"""A chat as token sequences, in which each assistant's turn follows the prompt that it answers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from ds_models.chat.coverage import content_of, parts_of, require_shown
from ds_models.chat.messages import Chat, ChatError, Message, is_answer
from ds_models.chat.template import Template
from ds_models.chat.turns import Turn, TurnFinder, shared_length

_PROOFS = 3  # turns of one kind that are rendered before the rest are read from the whole chat
_LONGEST_TOKEN = 128  # characters


class Tokens(NamedTuple):
    ids: list[int]
    written: list[int | None]  # what the model must write after each of them, if anything


class _Passage:
    """Turns that fit in one sequence, since each one's prompt starts with the turns before it."""

    def __init__(self) -> None:
        self.pieces: list[str] = []  # context and bodies, by turns
        self.stops: list[str] = []
        self.length = 0

    def add(self, context: str, body: str, stop: str) -> None:
        self.pieces += [context, body]
        self.stops.append(stop)
        self.length += len(context) + len(body)


class _Pattern(NamedTuple):
    """Where a turn lies, in terms of control tokens, which no data can spell."""

    before: tuple[str, ...]  # since the previous turn
    header: str  # the text between the last of those and the turn
    within: tuple[str, ...]  # with the one that follows the turn
    stop: str


class ChatFormat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], now: datetime) -> None:
        """`stop_ids` are the model's end tokens. A template that prints the date prints `now`."""
        self._template = Template(tokenizer, now)
        self._vocabulary = self._template.vocabulary
        known = [n for n in (tokenizer.eos_token_id, *stop_ids) if n is not None]
        names = tokenizer.convert_ids_to_tokens(known)
        self._ids = self._vocabulary.ids | dict(zip(names, known, strict=True))
        self._finder = TurnFinder(self._template, [name for name in names if name])
        self.stop_ids: set[int] = set()  # those that have ended a turn so far
        self.markers, self.thinking_switches = self._template.markers, self._template.switches

    def has_variable(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self._template.source))

    def reads(self, key: str) -> bool:
        """Whether the template may use this key of a message."""
        return any(form in self._template.source for form in (f".{key}", f"'{key}'", f'"{key}"'))

    def encode(self, chat: Chat, limit: int) -> tuple[list[Tokens], bool]:
        """One sequence, or more if the template rewrites earlier turns, and whether any was cut.

        A sequence has at most `limit` tokens, counting the last one that is written.
        """
        errors = []
        for form in self._template.forms(chat):
            try:
                return self._encode(form, limit)
            except ChatError as error:
                errors.append(error)
        # The form that got furthest says most. In the wrong one, a template drops all content.
        raise min(errors, key=lambda e: ("would drop" not in str(e), "the content" in str(e)))

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens that ask for the assistant's next turn."""
        errors = []
        for form in self._template.forms(chat):
            try:
                text = self._template.render(form, len(form.messages), prompt=True)
                self._check_context(form, 0, len(form.messages), text)
                return self._vocabulary.encode([text])[0]
            except ChatError as error:
                errors.append(error)
        raise errors[0]

    def _encode(self, chat: Chat, limit: int) -> tuple[list[Tokens], bool]:
        sequences, is_cut = [], False
        for passage in self._passages(chat, limit):
            tokens = self._tokens(passage, limit)
            is_cut |= len(tokens.ids) >= limit
            tokens = Tokens(tokens.ids[: limit - 1], tokens.written[: limit - 1])
            if all(token is None for token in tokens.written):
                break  # later prompts are longer still
            sequences.append(tokens)
        return sequences, is_cut

    def _tokens(self, passage: _Passage, limit: int) -> Tokens:
        pieces, room = [], limit * _LONGEST_TOKEN
        for piece in passage.pieces:  # tokenizers need much memory for long text
            pieces.append(piece[: max(room, 0)])
            room -= len(piece)
        groups, tokens = self._vocabulary.encode(pieces), Tokens([], [])
        for context, body, stop in zip(groups[::2], groups[1::2], passage.stops, strict=True):
            self.stop_ids.add(self._ids[stop])
            tokens.ids.extend(context + body)
            # The stop token is only written. The next prompt may have another in its place.
            written: list[int | None] = [*[None] * len(context), *body, self._ids[stop]]
            tokens.written.extend(written[1:])
        return tokens

    def _passages(self, chat: Chat, limit: int) -> Iterator[_Passage]:
        """Rendering for every turn would take quadratic time, so patterns that hold are reused."""
        answers = [index for index, message in enumerate(chat.messages) if is_answer(message)]
        if not answers:
            raise ChatError("the chat has no assistant's turn to learn from")
        is_long = len(answers) > 2 * _PROOFS
        whole = self._template.render(chat, answers[-1] + 1) if is_long else ""
        patterns: defaultdict[object, Counter[_Pattern | None]] = defaultdict(Counter)
        rewritten: set[object] = set()  # the kinds of turn that look different in the whole chat
        passage, done, follows_whole = _Passage(), 0, False
        for index in answers:
            kind = tuple(map(self._kind, chat.messages[done : index + 1]))
            may_skip = follows_whole and kind not in rewritten and index != answers[-1]
            proven = [p for p, count in patterns[kind].items() if p and count >= _PROOFS]
            places = (self._locate(chat, done, index, whole, passage.length, p) for p in proven)
            if may_skip and (located := next(filter(None, places), None)):
                passage.add(*located)
            elif turn := self._render_turn(chat, index):
                shared = shared_length("".join(passage.pieces), turn.prompt)
                self._check_context(chat, done, index, turn.prompt[shared:])
                if shared < passage.length:
                    yield passage
                    passage = _Passage()
                context = turn.prompt[passage.length :]
                passage.add(context, turn.body, turn.stop)
                if len(turn.prompt.split(maxsplit=2 * limit)) > 2 * limit:
                    break  # it is already too long, as few tokens hold more than a word
                if follows_whole := whole.startswith(turn.prompt + turn.body):
                    after = whole[passage.length : passage.length + _LONGEST_TOKEN]
                    patterns[kind][
                        self._pattern(chat.messages[index - 1], context, turn, after)
                    ] += 1
                else:
                    rewritten.add(kind)
            else:
                continue
            done = index + 1
        yield passage

    def _render_turn(self, chat: Chat, index: int) -> Turn | None:
        """None for an opening greeting that the template has no way to ask for."""
        try:
            prompt = self._template.render(chat, index, prompt=True)
        except ChatError:
            roles = [message["role"] for message in chat.messages]
            if "user" in roles[:index] or not any(map(is_answer, chat.messages[index + 1 :])):
                raise
            return None
        return self._finder.find(chat, index, prompt)

    def _check_context(self, chat: Chat, first: int, index: int, rendered: str) -> None:
        parts = [(tool["function"]["name"], 'the "tools"') for tool in chat.tools if not first]
        for number, message in enumerate(chat.messages[first:index], start=first + 1):
            # Templates drop earlier reasoning by design.
            parts += parts_of(message, number, self._template.markers, with_reasoning=False)
        require_shown(parts, rendered)

    def _kind(self, message: Message) -> object:
        """All that a template is likely to treat two messages differently by."""
        controls = self._vocabulary.controls.findall(content := content_of(message))
        markers = [marker in content for marker in self._template.markers or ()]
        return message["role"], *sorted(message), bool(content.strip()), *controls, *markers

    def _pattern(self, previous: Message, context: str, turn: Turn, after: str) -> _Pattern | None:
        controls = self._vocabulary.controls
        header, following = controls.split(context)[-1], controls.match(after)
        text = content_of(previous).strip()
        if not following or header == context or (text and text in header):
            return None
        before, within = controls.findall(context), [*controls.findall(turn.body), following[0]]
        return _Pattern(tuple(before), header, tuple(within), turn.stop)

    def _locate(
        self, chat: Chat, first: int, index: int, whole: str, start: int, pattern: _Pattern
    ) -> tuple[str, str, str] | None:
        """The context, body and stop of the turn that follows `start`, if it fits the pattern."""
        expected = pattern.before + pattern.within
        tokens = self._vocabulary.controls.finditer(whole, start)
        found = [token for _, token in zip(expected, tokens, strict=False)]
        if tuple(token[0] for token in found) != expected:
            return None
        header = found[len(pattern.before) - 1].end()
        if not whole.startswith(pattern.header, header):
            return None
        middle, end = header + len(pattern.header), found[-1].start()
        try:
            self._check_context(chat, first, index, whole[start:middle])
            parts = parts_of(chat.messages[index], index + 1, self._template.markers)
            require_shown(parts, whole[middle:end])
        except ChatError:
            return None
        return whole[start:middle], whole[middle:end], pattern.stop
