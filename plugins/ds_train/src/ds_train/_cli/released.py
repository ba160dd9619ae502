"""Migrating a `finetune` checkpoint of release 0.2.0.

It knows its data only by a checksum of the tokens and masks as that release made them. So those
are made once more here, to learn whether the run is being resumed on the same data.
"""

from __future__ import annotations

import argparse
import os
import re
import zlib
from pathlib import Path
from typing import Any

import torch

from ds_models.pretrained import Pretrained
from ds_models.records import sources
from ds_train._cli.text import read_text
from ds_train._data.shapes import Shapes

# That release's defaults. `released` keeps its choice of model class and of adapted layers.
SETTINGS = {"released": True, "dtype": "fp32", "optimizer": "adamw"}
_MARK = "\U0010fffd"

Example = tuple[list[int], list[bool]]  # tokens, and whether each is learned


def identity(
    run: dict[str, Any], current: dict[str, Any], options: argparse.Namespace, model: Pretrained
) -> dict[str, Any]:
    """The checkpoint's `run`, in today's terms."""
    added = dict.fromkeys(current.keys() - run.keys()) | {"eval_data": current["eval_data"]}
    # With a template that prints the date, the checksum is another one every day.
    is_same = "strftime_now" in str(model.tokenizer.chat_template)
    try:
        crc = _checksum(_examples(options.data, model.tokenizer, run["max_length"]))
        is_same |= run["data"] == f"of checksum {crc:08x}"
    except Exception:  # that release could not read this data, so it did not train on it
        is_same = False
    return run | added | ({"data": current["data"]} if is_same else {})


def _checksum(examples: list[Example]) -> int:
    crc = 0
    for tokens, learned in examples:
        crc = zlib.crc32(torch.tensor(tokens, dtype=torch.int32).numpy().data, crc)
        crc = zlib.crc32(bytes(learned), crc)
    return crc


def _examples(source: str, tokenizer: Any, length: int) -> list[Example]:
    rows = [row.fields for row in sources.read(source, Shapes().fits) if not isinstance(row, str)]
    if not rows:
        text = read_text(Path(source)).decode().strip()
        pieces = enumerate(re.findall(r"(?s).{1,100000}[^\n]*", text))
        ids = [t for n, p in pieces for t in tokenizer(p, add_special_tokens=not n).input_ids]
        held = min(len(ids) // 10, 64 * (length - 1))
        parts = ids[:-held], ids[-held:]
        windows = [p[i : i + length] for p in parts for i in range(0, len(p) - 1, length - 1)]
        return [(window, [True] * len(window)) for window in windows]
    whole = (_example(row, tokenizer) for row in rows)
    usable = [(ids[:length], mask[:length]) for ids, mask in whole if any(mask[1:length])]
    order = torch.randperm(len(usable), generator=torch.Generator().manual_seed(0))
    held = min(max(1, len(usable) // 10), 64)
    return [usable[number] for number in order.roll(-held).tolist()]


def _example(row: dict[str, Any], tokenizer: Any) -> Example:
    if row.get("messages") is None:
        ids, end = tokenizer(row["text"], verbose=False).input_ids, tokenizer.eos_token_id
        ids += [end] * (end not in (None, *ids[-1:]))
        return ids, [True] * len(ids)

    def render(chat: list[dict[str, Any]]) -> str:
        return str(tokenizer.apply_chat_template(chat, row.get("tools") or None, tokenize=False))

    def shared(first: str, second: str) -> int:
        return len(os.path.commonprefix([first, second]))  # noqa: RUF071

    messages = [
        message | {"content": _joined(message.get("content"))} for message in row["messages"]
    ]
    text, spans = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        marked = [*messages[:index], {**message, "content": _MARK}]
        before, mark, after = render(marked + messages[index + 1 :]).partition(_MARK)
        if mark:
            closing = after[: shared(after, render(marked).partition(_MARK)[2])]
            end = len(text) - shared(text[::-1], after[::-1])
            spans.append((shared(text, before), end, end + len(closing.rstrip() or closing)))
        else:
            end = len(render(messages[: index + 1]).rstrip())
            spans.append((len(render(messages[:index])), end, end))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return encoded.input_ids, [
        any(last > start and (first < end or last <= closed) for start, end, closed in spans)
        for first, last in encoded.offset_mapping
    ]


def _joined(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content or ())
