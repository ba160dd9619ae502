"""The responses of OpenAI's protocol, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from collections import defaultdict
from typing import Any

from ds_infer._engine.sampling import Logprob
from ds_infer._engine.vocabulary import Vocabulary
from ds_infer._serve.choices import Choice, Delta

Json = dict[str, Any]

_LOWEST = -9999.0  # JSON has no infinity


class Completion:
    """Of text. A chunk has the same form as the whole."""

    _prefix, _kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, vocabulary: Vocabulary, choices: list[Choice], n: int) -> None:
        self._vocabulary, self._choices, self._n = vocabulary, choices, n
        self._head = {"id": f"{self._prefix}-{secrets.token_hex(12)}", "model": model}
        self._created = int(time.time())
        self._counts: defaultdict[int, int] = defaultdict(int)  # each choice's offset, or its calls

    def whole(self, deltas: list[Delta]) -> Json:
        each: list[list[Delta]] = [[] for _ in self._choices]
        for delta in deltas:
            each[delta.index].append(delta)
        return self._wrapped([self._choice(own, False) for own in each], False, self._usage())

    def opening(self) -> list[Json]:
        return []

    def chunk(self, delta: Delta) -> Json | None:
        if not (any(delta.piece) or delta.logprob or delta.finish_reason):
            return None
        return self._wrapped([self._choice([delta], True)], True)

    def usage_chunk(self) -> Json:
        return self._wrapped([], True, self._usage())

    def _wrapped(self, choices: list[Json], is_chunk: bool, usage: Json | None = None) -> Json:
        kind = {"object": self._kinds[is_chunk], "created": self._created}
        return {**self._head, **kind, "choices": choices, "usage": usage}

    def _usage(self) -> Json:
        firsts = self._choices[:: self._n]  # a prompt counts once
        prompt = sum(choice.prompt_tokens for choice in firsts)
        completion = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }

    def _choice(self, deltas: list[Delta], is_chunk: bool) -> Json:
        index, logprobs = deltas[0].index, [delta.logprob for delta in deltas if delta.logprob]
        return {
            "index": index,
            **self._said(deltas, is_chunk),
            "logprobs": self._logprobs(index, logprobs) if logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }

    def _said(self, deltas: list[Delta], is_chunk: bool) -> Json:
        return {"text": "".join(delta.piece.content for delta in deltas)}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        tokens, offsets = [self._spelled(each.token)["token"] for each in logprobs], []
        for token in tokens:
            offsets.append(self._counts[index])
            self._counts[index] += len(token)
        tops = (reversed(each.top.items()) for each in logprobs)  # of two alike, the likelier stays
        return {
            "tokens": tokens,
            "token_logprobs": [max(each.logprob, _LOWEST) for each in logprobs],
            "top_logprobs": [
                {self._spelled(token)["token"]: max(value, _LOWEST) for token, value in top}
                for top in tops
            ],
            "text_offset": offsets,
        }

    def _spelled(self, token: int) -> Json:
        spelling = self._vocabulary.bytes_of(token)
        return {"token": spelling.decode(errors="backslashreplace"), "bytes": list(spelling)}


class ChatCompletion(Completion):
    _prefix, _kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._wrapped([{"index": each.index, **start}], True) for each in self._choices]

    def _said(self, deltas: list[Delta], is_chunk: bool) -> Json:
        calls, index = [], deltas[0].index
        for call in (call for delta in deltas for call in delta.piece.calls):
            # Some templates take only nine letters and digits for an id.
            named = {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
            calls.append({"index": self._counts[index], **named} if is_chunk else named)
            self._counts[index] += 1
        parts = {
            "reasoning_content": "".join(delta.piece.reasoning for delta in deltas),
            "content": "".join(delta.piece.content for delta in deltas),
            "tool_calls": calls,
        }
        said = {name: part for name, part in parts.items() if part}
        if is_chunk:
            return {"delta": said}
        return {"message": {"role": "assistant", "content": None if calls else "", **said}}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {**self._spelled(token), "logprob": max(value, _LOWEST)}

        content = [
            {**entry(token, value), "top_logprobs": [entry(*each) for each in top.items()]}
            for token, value, top in logprobs
        ]
        return {"content": content}
