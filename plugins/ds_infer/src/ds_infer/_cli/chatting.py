"""`ds-accel chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from importlib import import_module
from typing import Any

from ds_infer._cli.common import show, start_engine, vocabulary_of
from ds_infer._engine.engine import Engine
from ds_infer._engine.vocabulary import TooLong
from ds_models import hub
from ds_models.pretrained import Pretrained

_SETTINGS = ("max_new_tokens", "temperature", "top_p", "seed")


def main(options: argparse.Namespace) -> int:
    pretrained = Pretrained(options.model, options.base)
    with hub.using(pretrained.name):
        vocabulary_of(pretrained).require_template()
    engine, is_typed = start_engine(pretrained, options), sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import_module("readline")  # which gives `input` its editing keys
        print("/clear starts again, Ctrl-C cuts a reply short, and Ctrl-D ends.", file=sys.stderr)
    settings = {name: getattr(options, name) for name in _SETTINGS}
    opening = [{"role": "system", "content": options.system}] if options.system else []
    history, status = opening, 0
    while (said := _read(is_typed)) not in (None, "/exit"):
        if said == "/clear":
            history = opening
        elif said and re.fullmatch(r"/\w+", said):
            print("the commands are /clear and /exit", file=sys.stderr)
        elif said:
            asked = [*history, {"role": "user", "content": said}]
            try:
                history = [*asked, _answer(engine, asked, settings)]
            except ValueError as error:
                advice = "; /clear starts again" * isinstance(error, TooLong)
                show(f"{error}{advice}\n", sys.stderr)
                status = int(not is_typed)
    return status


def _read(is_typed: bool) -> str | None:
    """A line that ends in a backslash goes on in the next."""
    lines: list[str] = []
    try:
        while (line := input((". " if lines else "> ") * is_typed).rstrip("\r")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines).strip() or None
    return "\n".join([*lines, line]).strip()


def _answer(engine: Engine, messages: list[Any], settings: dict[str, Any]) -> dict[str, str]:
    """Reasoning goes to stderr."""
    request = engine.request(messages, **settings)
    reply, reasoning, content = engine.vocabulary.reply_format.reply(request.tokens, []), "", ""
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(engine.run([request])) as run:
        for update in run:
            token = None if update.token in request.ends else update.token
            piece = reply.add(token, update.text, update.finish_reason is not None)
            begins = bool(reasoning and piece.content and not content)
            show(piece.reasoning + "\n\n" * begins, sys.stderr)
            show(piece.content, sys.stdout)
            reasoning, content = reasoning + piece.reasoning, content + piece.content
    print(flush=True)
    if request.finish_reason == "length":
        print(f"(cut short after {len(request.result().tokens)} tokens)", file=sys.stderr)
    return {"role": "assistant", "content": content}
