"""A record as sequences of tokens, each token beside the one that is to be learned after it."""

from __future__ import annotations

import functools
from collections.abc import Collection
from datetime import datetime
from typing import Any

from ds_models.chat import KNOWN_KEYS, Chat, ChatFormat
from ds_train._data.packing import IGNORED, TokenSequence, sequence_of
from ds_train._data.shapes import Record

_LONGEST_TOKEN = 128  # characters


class Encoder:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], now: datetime) -> None:
        self.tokenizer, self._known_stops, self._now = tokenizer, stop_ids, now
        self.stop_ids: set[int] = set()  # those that end the examples so far
        self.unused: dict[str, None] = {}  # keys of messages

    def encode(self, record: Record, length: int) -> tuple[list[TokenSequence], bool]:
        """Its sequences of up to `length` tokens, and whether any was cut. Raises ValueError."""
        if record.chat is None:
            return self._continuation("", record.text or "", length)
        if record.is_pair and not record.chat.tools and not self.tokenizer.chat_template:
            *context, answer = (message["content"] for message in record.chat.messages)
            prompt = "\n\n".join(context)
            gap = "" if prompt[-1].isspace() or answer[0].isspace() else "\n"
            return self._continuation(prompt + gap, answer, length)
        return self._chat(record.chat, length)

    def tokens_of(self, text: str, is_start: bool, **options: bool) -> list[int]:
        """At the start of a text they begin with the start token, but never with two."""
        tokens: list[int] = self.tokenizer(
            text, add_special_tokens=False, verbose=False, **options
        ).input_ids
        if not is_start or tokens[: len(self._start)] == self._start:
            return tokens
        return self._start + tokens

    @functools.cached_property
    def _start(self) -> list[int]:
        bare, framed = (
            self.tokenizer("a", add_special_tokens=on).input_ids for on in (False, True)
        )
        return list(framed[: framed.index(bare[0])]) if bare else []

    @functools.cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self._known_stops, self._now)

    def _continuation(
        self, prompt: str, text: str, length: int
    ) -> tuple[list[TokenSequence], bool]:
        """With no prompt it is a `text` record, which may spell special tokens."""
        room, as_text = length * _LONGEST_TOKEN, {"split_special_tokens": bool(prompt)}
        tokens = self.tokens_of((prompt + text)[:room], True, **as_text)
        asked = self.tokens_of(prompt[:room], True, **as_text) if prompt else []
        if tokens[: len(asked)] != asked:  # the model meets the prompt as it is tokenized alone
            tokens = asked + self.tokens_of(text[:room], False, **as_text)
        if (end := self.tokenizer.eos_token_id) is not None:
            self.stop_ids.add(end)
            tokens += [end] * (tokens[-1:] != [end])
        if len(tokens) < 2:
            raise ValueError("it has no token to predict")
        kept = tokens[:length]
        sequence = sequence_of(kept[:-1], kept[1:])
        sequence[: max(0, len(asked) - 1), 1] = IGNORED
        return [sequence] * (len(kept) > len(asked)), len(tokens) > length

    def _chat(self, chat: Chat, length: int) -> tuple[list[TokenSequence], bool]:
        found, is_cut = self._format.encode(chat, length)
        self.stop_ids |= self._format.stop_ids
        for key in {key for message in chat.messages for key in message} - KNOWN_KEYS:
            if not self._format.reads(key):
                self.unused[key] = None
        if not found and not is_cut:
            raise ValueError("it has no token to predict")
        targets = ([IGNORED if t is None else t for t in tokens.written] for tokens in found)
        return [sequence_of(t.ids, own) for t, own in zip(found, targets, strict=True)], is_cut
