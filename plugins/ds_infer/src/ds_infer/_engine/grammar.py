"""Holding a reply to a JSON Schema, with llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ds_accel import DsAccelError

LARGEST_SCHEMA = 200_000  # characters

# Given free white space, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One reply's place in its schema."""

    def __init__(self, tokenizer: LLTokenizer, schema: Mapping[str, Any]) -> None:
        try:
            text = json.dumps(schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the schema is not JSON: {error}") from None
        if len(text) > LARGEST_SCHEMA:
            raise ValueError(f"the schema is over the limit of {LARGEST_SCHEMA:,} characters")
        json.loads(text, object_hook=_refuse_long_integers)
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=_LAYOUT)
        if any(map(tokenizer.is_special_token, tokenizer.tokenize_str(text))):
            # Text that the schema forces would be tokenized, and become that control token.
            laid_out = json.dumps({"x-guidance": _LAYOUT, **schema})
            grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {laid_out}'
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._matcher.compute_bitmask()  # which fails if no JSON could follow the schema
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {self._cause()}")

    def mask(self, scores: NDArray[np.float32]) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        np.putmask(scores, allowed[: len(scores)] == 0, -np.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DsAccelError(f"the reply cannot follow its schema: {self._cause()}")

    def _cause(self) -> str:
        return self._matcher.get_error().strip().partition("\n")[0][:300]


def _refuse_long_integers(part: dict[str, Any]) -> dict[str, Any]:
    """llguidance would round them to the nearest float."""

    def check(digits: str) -> None:
        if abs(int(digits)) > 2**53:
            raise ValueError(f"the schema's {digits:.40} is beyond 2**53; make it a string")

    json.loads(json.dumps([part.get("const"), part.get("enum")]), parse_int=check)
    return part
