"""Turning text and chats into tokens, and marking the ones to learn."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_train._cli.records import Record, is_learned

_MARK = "\U0010fffd"  # for private use, so that no template has it
_PIECE = re.compile(r".{1,100000}[^\n]*", re.DOTALL)  # tokenizers need much memory for long text


class Example(NamedTuple):
    tokens: Tensor
    learned: Tensor  # whether each token is one to predict

    def cut(self, length: int) -> Example:
        return Example(self.tokens[:length], self.learned[:length])

    def has_targets(self) -> bool:
        return bool(self.learned[1:].any())


def tokens_of_text(tokenizer: Any, text: str) -> Tensor:
    pieces = [
        tokenizer(piece, add_special_tokens=number == 0, verbose=False).input_ids
        for number, piece in enumerate(_PIECE.findall(text))
    ]
    return torch.cat([_tensor([]), *map(_tensor, pieces)])


def windows(tokens: Tensor, length: int) -> list[Example]:
    """They overlap by one token, so that each is predicted once."""
    return [_all_of(tokens[i : i + length]) for i in range(0, len(tokens) - 1, length - 1)]


def from_record(tokenizer: Any, record: Record) -> Example:
    if record.messages is None:
        tokens = tokenizer(record.text, verbose=False).input_ids
        end = tokenizer.eos_token_id
        return _all_of(_tensor(tokens if end in (None, *tokens[-1:]) else [*tokens, end]))
    if not tokenizer.chat_template:
        raise ValueError('the model has no chat template; use its instruct version, or give "text"')
    text, spans = _rendered(tokenizer, record.messages, record.tools)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = torch.tensor(encoded.offset_mapping).unbind(1)
    learned = torch.zeros(len(starts), dtype=torch.bool)
    for start, end, closed in spans:
        learned |= (ends > start) & ((starts < end) | (ends <= closed))
    return Example(_tensor(encoded.input_ids), learned)


def _rendered(
    tokenizer: Any, messages: list[dict[str, Any]], tools: list[Any] | None
) -> tuple[str, list[tuple[int, int, int]]]:
    """The chat as text, and where each answer starts and ends in it, and where its turn closes.

    An answer is found by rendering the chat with a mark in its place. Lengths of shorter chats
    would mislead, since some templates render a turn differently while it is the last.
    """

    def render(chat: list[dict[str, Any]], tools: list[Any] | None = tools) -> str:
        return str(tokenizer.apply_chat_template(chat, tools=tools, tokenize=False))

    text, spans = render(messages), []
    without_calls = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
    if any(m.get("tool_calls") for m in messages) and render(without_calls) == text:
        raise ValueError("the model's chat template ignores tool_calls")
    if tools and render(messages, None) == text:
        raise ValueError("the model's chat template ignores tools")
    for index, message in enumerate(messages):
        if not is_learned(message):
            continue
        marked = [*messages[:index], {**message, "content": _MARK}]
        before, mark, after = render(marked + messages[index + 1 :]).partition(_MARK)
        if not mark and not message.get("tool_calls"):
            raise ValueError(f"the model's chat template leaves out message {index + 1}")
        if not mark:  # this template shows the calls in place of the content
            before = render(messages[:index])
            end = len(render(messages[: index + 1]).rstrip())
            spans.append((len(before), end, end))
            continue
        closing = after[: _shared(after, render(marked).partition(_MARK)[2])]
        end = len(text) - _shared(text[::-1], after[::-1])
        spans.append((_shared(text, before), end, end + len(closing.rstrip() or closing)))
    return text, spans


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _tensor(tokens: list[int]) -> Tensor:
    return torch.tensor(tokens, dtype=torch.int32)


def _all_of(tokens: Tensor) -> Example:
    return Example(tokens, torch.ones(len(tokens), dtype=torch.bool))
