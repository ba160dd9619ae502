"""Between a request's prompt, in any of its forms, and tokens."""

from __future__ import annotations

import functools
import numbers
import threading
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

from llguidance import LLTokenizer

from ds_models.chat import Chat, ChatFormat, read_chat
from ds_models.chat.replies import ReplyFormat

_LONGEST_TOKEN = 128  # characters


class Vocabulary:
    def __init__(self, tokenizer: Any, words: int, stop_ids: list[int]) -> None:
        """`tokenizer` may be None. `stop_ids` are those of the model's generation settings."""
        self._tokenizer, self.words, self._stop_ids = tokenizer, words, stop_ids
        self._format: tuple[date, ChatFormat] | None = None
        self._lock = threading.Lock()
        self.spell = functools.cache(lambda token: self.decode([token]))
        self.has_tokenizer = tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer; give the engine one, or use token lists")
        return self._tokenizer

    def require_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template; use its instruct version")

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        return ReplyFormat(self.tokenizer, self.chat_format)

    @property
    def chat_format(self) -> ChatFormat:
        """A template may print the date, and a server runs for days."""
        self.require_template()
        with self._lock:
            now = datetime.now()
            if self._format is None or self._format[0] != now.date():
                self._format = now.date(), ChatFormat(self.tokenizer, self._stop_ids, now)
            return self._format[1]

    def encode(self, prompt: Any, limit: int | None) -> tuple[list[int], bool]:
        """Its tokens, and whether it is a chat."""
        if isinstance(prompt, Mapping) and "messages" in prompt:
            for key in prompt.keys() - {"messages", "tools", "chat_template_kwargs"}:
                raise ValueError(f"a chat has no {key!r:.40}")
            prompt = read_chat(*map(prompt.get, ("messages", "tools", "chat_template_kwargs")))
        elif isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            prompt = read_chat(prompt)
        if isinstance(prompt, Chat):
            _check_text("".join(message["content"] for message in prompt.messages), limit)
            if not prompt.messages:
                raise ValueError("the chat has no messages")
            tokens = self.chat_format.prompt(prompt)
        elif isinstance(prompt, str):
            _check_text(prompt, limit)
            tokens = self.tokenizer(prompt, verbose=False).input_ids
            if tokens[:2] == [self.tokenizer.bos_token_id] * 2:  # as in training
                tokens = tokens[int(len(tokens) > len(self._bare(prompt))) :]
        else:
            return self._checked(prompt.tolist() if hasattr(prompt, "tolist") else prompt), False
        if tokens and max(tokens) >= self.words:
            raise ValueError("the tokenizer is not this model's")
        return self._checked(tokens), isinstance(prompt, Chat)

    def ends(self, is_chat: bool) -> frozenset[int]:
        """A chat template ends each turn with the tokenizer's own end token."""
        own = getattr(self._tokenizer, "eos_token_id", None)
        adds_own = own is not None and (is_chat or not self._stop_ids)
        return frozenset([*self._stop_ids, *[own] * adds_own])  # type: ignore[list-item]

    def decode(self, tokens: list[int]) -> str:
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is not None:
            return str(backend.decode(tokens, skip_special_tokens=False))
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def special(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special)

    @functools.cached_property
    def in_bytes(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        # A reply may end only with a token that ends every kind of request.
        ends = sorted(self.ends(is_chat=False))
        if not ends:
            raise ValueError("a schema needs a model that has an end token")
        return from_tokenizer(self.tokenizer, max(self.words, len(self.tokenizer)), ends)

    def bytes_of(self, token: int) -> bytes:
        if token in self.special or not self.ends(is_chat=False):
            return self.decode([token]).encode()
        return self.in_bytes.decode_bytes([token])

    def _bare(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _checked(self, tokens: Any) -> list[int]:
        if not isinstance(tokens, list | tuple):
            raise TypeError(f"a prompt is a text, a chat or tokens, not {type(tokens).__name__}")
        if not tokens:
            raise ValueError("the prompt is empty")
        for token in tokens:
            is_whole = type(token) is int or isinstance(token, numbers.Integral)
            if not is_whole or not 0 <= token < self.words:
                raise ValueError(f"the model has no token {token!r:.40}; it has {self.words}")
        return list(map(int, tokens))


def _check_text(text: str, limit: int | None) -> None:
    """Tokenizers need much time and memory for long text."""
    if limit and len(text) > limit * _LONGEST_TOKEN:
        raise TooLong(f"the model takes {limit} tokens, and the prompt has {len(text)} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8: it has half of a character") from None


class TooLong(ValueError):  # noqa: N818
    """A request does not fit the model's context or the cache."""


def context_limit(config: Any) -> int | None:
    """The most tokens that a prompt and its reply may have together."""
    text = config.get_text_config()
    scaling = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    if scaling in ("dynamic", "linear", "yarn"):  # which take a model past its stated length
        return None
    return getattr(text, "max_position_embeddings", None)


def longest(
    prompt: int, new: int | None, limit: int | None, holder: str = "the model"
) -> int | None:
    """Raises TooLong unless there is room for the new tokens, or without a count, for one."""
    if limit and prompt + (new or 1) > limit:
        more = f"{new} new ones are asked for" if new else "there is no room for a reply"
        raise TooLong(
            f"{holder} takes {limit} tokens in all, but the prompt has {prompt} and {more}"
        )
    return prompt + new if new else limit
