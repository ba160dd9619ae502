"""A pretrained model's configuration and tokenizer, with one sentence for whatever is wrong."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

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
def using(name: str) -> Iterator[Any]:
    """Yields transformers."""
    try:
        import transformers

        if os.environ.get("LOCAL_RANK", "0") != "0":
            logging: Any = transformers.utils.logging
            logging.set_verbosity_error()
            logging.disable_progress_bar()
        yield transformers
    except (DsAccelError, MemoryError):
        raise
    except Exception as error:  # hubs, tokenizers and configurations each have their own
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise DsAccelError(f"cannot use {name}: {cause}") from error


def load_config(name: str) -> Any:
    with using(name) as transformers:
        if os.path.exists(os.path.join(resolve(name), "adapter_config.json")):
            raise ValueError(
                "it is an adapter; name its base model, or merge it with peft's merge_and_unload"
            )
        return transformers.AutoConfig.from_pretrained(resolve(name), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with using(name) as transformers:
        if os.path.isdir(folder := resolve(name)) and not any(
            "token" in file or "vocab" in file for file in os.listdir(folder)
        ):
            raise ValueError("it has no tokenizer")
        loader = transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(resolve(name), trust_remote_code=False)
        # Given no files, transformers makes up one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise ValueError("it has no tokenizer")
        return tokenizer


def meta_model_like(name: str) -> Any:
    config = load_config(name)
    with using(name) as transformers, torch.device("meta"):
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        return kind(config) if config.architectures else kind.from_config(config)
