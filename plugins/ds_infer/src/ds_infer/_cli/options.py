"""The commands' arguments. Imports no torch, so help and mistakes answer at once."""

from __future__ import annotations

import argparse
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ds_accel import DsAccelError
from ds_accel.commands import become_a_rank, decoding
from ds_models.formats import FORMATS
from ds_models.options import DTYPES, add_model, add_placement, text

KEY_VARIABLE = "DS_ACCEL_API_KEY"


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ds-accel {command}", description=description)
    add_model(parser)
    add_placement(parser, list(DTYPES), "the checkpoint's own")
    add = parser.add_argument
    add("--quantize", choices=FORMATS, help="shrink the weights as they load")
    add("--cache-tokens", type=_count, metavar="N", help="default: half of the available memory")
    return parser


def _add_sampling(parser: argparse.ArgumentParser, length: str, temperature: str) -> None:
    add = parser.add_argument
    add("--system", type=text, metavar="TEXT", help="a system prompt, for a chat")
    add("--max-new-tokens", type=_count, metavar="N", help=f"default: {length}")
    add(
        "--temperature", type=float, help=f"sample at this, or 0 for greedy; default: {temperature}"
    )
    add("--top-p", type=float, metavar="P", help="sample the likeliest tokens that add up to this")
    add("--seed", type=int, help="for sampling")


def _count(given: str) -> int:
    if not given.isdecimal() or int(given) < 1:
        raise argparse.ArgumentTypeError("it must be a whole number of at least 1")
    return int(given)


def _schema(given: str) -> Any:
    try:
        is_inline = given.lstrip().startswith("{")
        return json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is neither JSON nor a file of it: {error}") from None


def _check_sampling(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.temperature and not 1e-6 <= options.temperature <= 1e6:
        parser.error("--temperature must be 0, or from 1e-6 to 1e6")
    if options.top_p is not None and not 0 < options.top_p <= 1:
        parser.error("--top-p must be above 0, and at most 1")
    if options.top_p is not None and not options.temperature:
        parser.error("--top-p is for sampling, so it needs a --temperature above 0")
    if not 0 <= (options.seed or 0) < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")


def generate(argv: Sequence[str]) -> int:
    parser = _parser("generate", "Stream a continuation to stdout, and report the speed on stderr.")
    source, add = parser.add_mutually_exclusive_group().add_argument, parser.add_argument
    source("--prompt", type=text, metavar="TEXT", help="default: what stdin has")
    source("--prompts", metavar="FILE", help="answer each line or record, as JSON Lines")
    add("--prompt-column", metavar="NAME", help="of --prompts; default: prompt, or messages")
    add("--chat", action="store_true", help="send the prompt as a user's message; print the reply")
    _add_sampling(parser, "64", "0")
    add("--schema", type=_schema, metavar="JSON", help="a JSON Schema for the reply, or its file")
    add("--ranks", type=_count, help="processes to split the model over; default: one")
    add("--json", action="store_true", help="print the text, tokens and speed as JSON, at the end")
    parser.set_defaults(max_new_tokens=64, temperature=0.0, seed=0)
    options = parser.parse_args(argv)
    _check_sampling(parser, options)
    if options.system and not options.chat:
        parser.error("--system needs --chat")
    if options.prompt_column and not options.prompts:
        parser.error("--prompt-column needs --prompts")
    if options.prompts and options.json:
        parser.error("--prompts writes JSON Lines, so it takes no --json")
    if options.prompt is None and options.prompts is None:
        if sys.stdin.isatty() or max(options.ranks or 1, int(os.environ.get("WORLD_SIZE", 1))) > 1:
            parser.error("give --prompt or --prompts, or on one rank, a prompt on stdin")
        try:
            options.prompt = text(decoding(sys.stdin.buffer).read().removesuffix("\n"))  # type: ignore[arg-type]
        except (UnicodeError, argparse.ArgumentTypeError):
            parser.error("the prompt on stdin is not UTF-8")
    if options.prompt == "":
        parser.error("--prompt is empty, or stdin is")
    become_a_rank(parser, argv, options.ranks, options.device)
    from ds_infer._cli import generating

    return generating.main(options)


def chat(argv: Sequence[str]) -> int:
    parser = _parser("chat", "Talk with a model. /clear starts again, and Ctrl-D ends.")
    _add_sampling(parser, "as many as fit", "the model's own")
    options = parser.parse_args(argv)
    _check_sampling(parser, options)
    become_a_rank(parser, argv, 1, options.device)
    from ds_infer._cli import chatting

    return chatting.main(options)


def serve(argv: Sequence[str]) -> int:
    parser = _parser("serve", "Serve a model over HTTP, in OpenAI's protocol.")
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; beyond loopback it needs a key")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes any that is free")
    add("--api-key", metavar="KEY", help=f"that clients must send; default: ${KEY_VARIABLE}")
    add("--max-requests", type=_count, default=1024, metavar="N", help="at once; default: 1024")
    options = parser.parse_args(argv)
    if options.api_key is None:
        options.api_key = os.environ.get(KEY_VARIABLE)
    if (key := options.api_key) is not None and not (key and all("!" <= c <= "~" for c in key)):
        parser.error("the API key must be ASCII letters, digits or signs, and not empty")
    try:
        family, _, _, _, address = socket.getaddrinfo(options.host, 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        parser.error(f"--host {options.host!r} is not an address")
    is_local = ipaddress.ip_address(address[0]).is_loopback
    if not is_local and key is None:
        parser.error(f"others can reach --host {options.host}, so give --api-key or {KEY_VARIABLE}")
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise DsAccelError("the server is an extra: install ds-accel-infer[serve]")
    become_a_rank(parser, argv, 1, options.device)
    # The port is taken before the model loads, so that a mistake shows at once.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address[0], options.port, *address[2:]))
        except (OSError, OverflowError) as error:
            raise DsAccelError(f"cannot listen on port {options.port}: {error}") from None
        from ds_infer._cli import serving

        return serving.main(options, listener, is_local)
