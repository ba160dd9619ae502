"""`ds-accel generate`, as one rank does it."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from collections import deque
from typing import Any

import torch

import ds_accel
from ds_accel import DsAccelError, ops
from ds_infer._cli import prompts
from ds_infer._cli.common import show, start_engine, vocabulary_of
from ds_infer._engine.engine import Engine
from ds_infer._engine.grammar import Grammar
from ds_infer._engine.request import Request
from ds_infer._engine.scheduler import MAX_RUNNING
from ds_infer._engine.settings import Settings
from ds_infer._engine.vocabulary import context_limit, longest
from ds_models import hub
from ds_models.options import DTYPES
from ds_models.pretrained import Pretrained
from ds_models.records.errors import RecordError

_AHEAD = 8 * MAX_RUNNING  # prompts that may be answered before an earlier one


def main(options: argparse.Namespace) -> int:
    ranks, is_first = int(os.environ.get("WORLD_SIZE", "1")), os.environ.get("RANK", "0") == "0"
    listed = list(prompts.read(options)) if options.prompts else []
    if options.prompts and not listed:
        raise DsAccelError(f"{options.prompts} has no prompts")
    # The flags decide how to decode; of the checkpoint's own settings, only its end tokens stay.
    settings = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "top_p": options.top_p or 1}
    settings |= {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "seed")}
    settings["schema"] = options.schema
    pretrained = Pretrained(options.model, options.base)
    _check(pretrained, options, listed, settings)
    engine = start_engine(pretrained, options, ranks)
    try:
        if options.prompts:
            _answer_all(engine, listed, settings, is_first)
        else:
            _answer_one(engine, options, settings, ranks, is_first)
    except ValueError as error:  # such as a cache that is too small
        raise DsAccelError(str(error)) from None
    return 0


def _check(
    pretrained: Pretrained,
    options: argparse.Namespace,
    listed: list[prompts.Prompt],
    settings: dict[str, Any],
) -> None:
    vocabulary, limit = vocabulary_of(pretrained), context_limit(pretrained.config)

    def check(prompt: Any) -> None:
        longest(len(vocabulary.encode(prompt, limit)[0]), options.max_new_tokens, limit)

    with hub.using(pretrained.name):
        if options.chat:
            vocabulary.require_template()
        if not listed:
            check(prompts.as_asked(options.prompt, options))
    for place, _, prompt in listed:
        try:
            check(prompt)
        except (ValueError, TypeError) as error:
            raise RecordError(options.prompts, place, error) from None
    try:
        if Settings(**settings).schema is not None:
            Grammar(vocabulary.in_bytes, options.schema)
    except ValueError as error:
        raise DsAccelError(f"--schema: {error}") from None


def _answer_one(
    engine: Engine, options: argparse.Namespace, settings: dict[str, Any], ranks: int, speaks: bool
) -> None:
    request = engine.request(prompts.as_asked(options.prompt, options), **settings)
    echoed = "" if options.chat or options.schema is not None else options.prompt
    streams, times = speaks and not options.json, [time.perf_counter()]
    if streams:
        show(echoed, sys.stdout)
    for update in engine.run([request]):
        times.append(time.perf_counter())
        if streams:
            show(update.text + "\n" * bool(update.finish_reason), sys.stdout)
    result, (start, first, *later) = request.result(), times
    report = {
        "text": f"{echoed}{result.text}",
        "new_tokens": result.tokens,
        "finish_reason": result.finish_reason,
        "seconds_to_first_token": first - start,
        "tokens_per_second": len(later) / (later[-1] - first) if later else None,
        "device": ds_accel.get_accelerator().name,
        "kernel": "transformers"
        if engine.notes
        else ops.selected_kernel("paged_attention", engine.device, engine.dtype),
        "dtype": next(key for key, name in DTYPES.items() if getattr(torch, name) == engine.dtype),
        "quantize": options.quantize,
        "ranks": ranks,
    }
    if streams:
        speed = f", then {report['tokens_per_second']:.1f} tokens per second" if later else ""
        weights = f" with {options.quantize} weights" if options.quantize else ""
        setup = f"{report['kernel']}, {report['dtype']}{weights}, {ranks} rank{'s' * (ranks > 1)}"
        print(f"{(first - start) * 1e3:.0f} ms to first token{speed} ({setup})", file=sys.stderr)
    elif speaks:
        print(json.dumps(report, indent=2))
    if options.schema is not None and result.finish_reason == "length":
        raise DsAccelError("the reply ended before its JSON did; raise --max-new-tokens")


def _answer_all(
    engine: Engine, listed: list[prompts.Prompt], settings: dict[str, Any], speaks: bool
) -> None:
    """Each line is written as soon as those before it are, so an interrupt loses little."""
    unsent, sent = enumerate(listed), deque[tuple[prompts.Prompt, Request]]()
    start, tokens, cut = time.perf_counter(), 0, 0
    while True:
        for index, entry in itertools.islice(unsent, _AHEAD - len(sent)):
            request = engine.request(entry.prompt, **settings | {"seed": settings["seed"] + index})
            engine.submit(request)
            sent.append((entry, request))
        if not sent:
            break
        engine.step()
        while sent and sent[0][1].finish_reason:
            entry, request = sent.popleft()
            result = request.result()
            tokens, cut = tokens + len(result.tokens), cut + (result.finish_reason == "length")
            line = {
                "input": entry.record,
                "text": result.text,
                "finish_reason": result.finish_reason,
            }
            if speaks:
                print(_strict_json(line), flush=True)
    if speaks:
        rate = tokens / (time.perf_counter() - start)
        said = f"; {cut} reached --max-new-tokens" * bool(cut)
        print(f"{len(listed)} replies at {rate:.1f} tokens per second{said}", file=sys.stderr)
    if cut and settings["schema"] is not None:
        raise DsAccelError(f"{cut} replies ended before their JSON did; raise --max-new-tokens")


def _strict_json(value: Any) -> str:
    """pandas writes a missing value as NaN, which JSON does not have."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
