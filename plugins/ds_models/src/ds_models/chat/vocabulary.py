"""Tokenizing a rendered chat so that only the template's own text gives control tokens.

Each control token has an alias, a long random name that no data holds. Where a message spells a
token, the alias goes through the template in its place. In the result the two are swapped, and
a copy of the tokenizer that knows the tokens only by their aliases reads it.
"""

from __future__ import annotations

import bisect
import functools
import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer

from ds_models.chat.messages import ChatError


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Vocabulary:
    def __init__(self, tokenizer: Any, source: str) -> None:
        """A control token is a special one, or an added one that the template's `source` has."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ChatError("chats need a tokenizer with a tokenizer.json")
        self._original, self._unknown = tokenizer.backend_tokenizer, tokenizer.unk_token_id
        added = self._original.get_added_tokens_decoder()
        self.special = {token.content for token in added.values() if token.special}
        self.ids = {
            token.content: number
            for number, token in added.items()
            if token.content.strip() and (token.special or token.content in source)
        }
        self.controls = _any_of(self.ids)
        # Digits come through JSON, changes of case and Unicode normalization as they are.
        stem = str(10**30 + secrets.randbelow(10**30))
        self._aliases = {text: f"({stem}{number})" for text, number in self.ids.items()}
        self._spellings = {alias: text for text, alias in self._aliases.items()}
        self._any_alias = re.compile(rf"\({stem}\d+\)")
        self._either = re.compile(f"{self._any_alias.pattern}|{self.controls.pattern}")
        self._break = f"({stem})"  # it ends a token, and is none itself

    def escape(self, value: Any, but: Collection[str] = ()) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.controls.sub(lambda m: m[0] if m[0] in but else self._aliases[m[0]], value)

    def unescape(self, text: str) -> str:
        return self._any_alias.sub(lambda match: self._spellings[match[0]], text)

    def encode(self, pieces: Sequence[str]) -> list[list[int]]:
        """The pieces are tokenized as one text, except that no token lies in two of them."""
        swap = self._swap
        pieces = [self._either.sub(lambda match: swap[match[0]], piece) for piece in pieces]
        groups, straddled = self._encode(pieces)
        if straddled:
            broken = [piece + self._break * (n in straddled) for n, piece in enumerate(pieces)]
            groups, _ = self._encode(broken)
        return groups

    def _encode(self, pieces: Sequence[str]) -> tuple[list[list[int]], set[int]]:
        """The tokens that start in each piece, and the pieces that have one that ends later."""
        tokenizer, original_ids, forbidden = self._renamed
        encoding = tokenizer.encode("".join(pieces), add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        for number in forbidden.intersection(ids):
            spelled = tokenizer.id_to_token(number)
            raise ChatError(f"the tokenizer cannot keep {spelled!r} in a message as text")
        groups, straddled, first, end = [], set(), 0, 0
        for number, piece in enumerate(pieces):
            end += len(piece)
            last = bisect.bisect_left(offsets, (end, 0), first)
            if last and offsets[last - 1][1] > end:
                straddled.add(number)
            restored = (original_ids.get(token, token) for token in ids[first:last])
            groups.append([token for token in restored if token is not None])
            first = last
        return groups, straddled

    @functools.cached_property
    def _swap(self) -> dict[str, str]:
        return self._aliases | self._spellings

    @functools.cached_property
    def _renamed(self) -> tuple[Any, dict[Any, int | None], set[int]]:
        """The copy, the real id of each of its added tokens, and the ids that it must not give."""
        spec = json.loads(self._original.to_str())
        spec.update(post_processor=None, truncation=None, padding=None)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        real_ids: dict[str, int | None] = {self._break: None}
        for token in spec["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
            real_ids[token["content"]] = token["id"]
        spec["added_tokens"].append({"id": 0, "content": self._break, **flags})
        copy = Tokenizer.from_str(json.dumps(spec))
        original_ids = {copy.token_to_id(text): number for text, number in real_ids.items()}
        if any(copy.model.id_to_token(copy.token_to_id(alias)) for alias in self._spellings):
            raise ChatError(
                "the tokenizer's ids have gaps, so its chats cannot be tokenized safely"
            )
        forbidden = {self.ids[text] for text in self.special & self.ids.keys()}
        return copy, original_ids, forbidden - original_ids.keys() - {self._unknown}
