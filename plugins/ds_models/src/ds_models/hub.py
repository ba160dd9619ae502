"""A pretrained model's configuration and tokenizer, with one sentence for whatever is wrong."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from ds_accel import DsAccelError


def resolve(name: str) -> str:
    """A folder becomes absolute, since checkpoints and adapters refer back to it."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return os.path.abspath(path)
    if name.startswith((".", "/", "~")) or os.path.exists(path):
        raise DsAccelError(f"cannot use {name}: there is no such folder")
    return name


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    logging: Any = transformers.utils.logging
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    if not is_first:
        logging.set_verbosity_error()
    had_bars = logging.is_progress_bar_enabled()
    if had_bars and not (is_first and sys.stderr.isatty()):
        logging.disable_progress_bar()
    try:
        yield
    except (DsAccelError, MemoryError):
        raise
    except Exception as error:  # hubs, tokenizers and configurations each have their own
        cause = " ".join(str(error).split())[:600] or type(error).__name__
        if isinstance(error, OSError) and not os.path.isdir(os.path.expanduser(name)):
            cause = f"it is no folder, and the hub says: {cause}"
        raise DsAccelError(f"cannot use {name}: {cause}") from error
    finally:
        if had_bars:
            logging.enable_progress_bar()


def has_file(name: str, file: str) -> bool:
    with using(name), contextlib.suppress(OSError):  # if it is out of reach, its config will say so
        return bool(cached_file(name, file))
    return False


def load_config(name: str, revision: str | None = None) -> Any:
    with using(name):
        loader = transformers.AutoConfig
        return loader.from_pretrained(resolve(name), revision=revision, trust_remote_code=False)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with using(name):
        if os.path.isdir(folder := resolve(name)) and not any(
            "token" in file or "vocab" in file for file in os.listdir(folder)
        ):
            raise ValueError("it has no tokenizer")
        loader = transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(folder, revision=revision, trust_remote_code=False)
        # Given no files, transformers makes up one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise ValueError("it has no tokenizer")
        return tokenizer
