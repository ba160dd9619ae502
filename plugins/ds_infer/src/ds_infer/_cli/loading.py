"""Loading the tokenizer, the prompt and the model that `ds-accel generate` is asked for."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file

from ds_accel import DsAccelError
from ds_infer._accelerate import accelerate_in_place
from ds_infer._cli.adapters import Adapter
from ds_infer._cli.weights import unloaded_model, whole_model
from ds_infer._families import FAMILIES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load(options: argparse.Namespace, ranks: int) -> tuple[Any, Tensor, Any]:
    """The config and the prompt are checked first, since the weights may be a long download."""
    logging: Any = transformers.utils.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        logging.disable_progress_bar()
    name = os.path.expanduser(options.model)
    try:
        _check_folder(name, "there is no such folder")
        adapter = Adapter(name) if find_adapter_config_file(name) else None
        base_name = adapter.base_name if adapter else name
        _check_folder(base_name, f"it is an adapter for {base_name}, and there is no such folder")
        config = transformers.AutoConfig.from_pretrained(base_name, trust_remote_code=False)
        _check_kind(config)
        has_tokenizer = adapter is None or has_file(name, "tokenizer_config.json")
        tokenizer = _tokenizer(name if has_tokenizer else base_name)
        prompt = _encode(tokenizer, options)
        vocab_size = (adapter and adapter.vocab_size) or config.vocab_size
        _check_prompt(prompt, config, vocab_size, options.max_new_tokens)
        dtype, load_weights = DTYPES.get(options.dtype), None
        if adapter:  # it is merged into the float weights
            model = adapter.merged_into(whole_model(base_name, dtype))
        elif options.quantize:
            model, load_weights = unloaded_model(name, config, dtype)
        else:
            model = whole_model(name, dtype)
        accelerate_in_place(model, ranks > 1, quantize=options.quantize, load=load_weights)
        return tokenizer, prompt, model
    except DsAccelError:
        raise
    except Exception as error:  # hubs, tokenizers and weight files each have their own
        cause = " ".join(str(error).split()) or type(error).__name__
        raise DsAccelError(f"cannot use {name}: {cause}") from None


def _check_folder(name: str, problem: str) -> None:
    if name.startswith((".", "/")) and not os.path.isdir(name):
        raise ValueError(problem)


def _check_kind(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise ValueError(f"its type is {config.model_type}, and not one of {', '.join(FAMILIES)}")
    for kind in config.architectures or ():
        if kind.endswith(("Classification", "QuestionAnswering")):
            raise ValueError(f"it is a {kind}, which does not generate text")


def _tokenizer(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"its tokenizer's files are missing, or do not load ({error})") from None


def _encode(tokenizer: Any, options: argparse.Namespace) -> Tensor:
    if not options.chat:
        return torch.tensor([tokenizer(options.prompt).input_ids])
    if not tokenizer.chat_template:
        raise ValueError("its tokenizer has no chat template, which --chat needs")
    message = {"role": "user", "content": options.prompt}
    encoded = tokenizer.apply_chat_template([message], add_generation_prompt=True)
    return torch.tensor([encoded["input_ids"]])


def _check_prompt(prompt: Tensor, config: Any, vocab_size: int, new_tokens: int) -> None:
    if not prompt.numel() or int(prompt.max()) >= vocab_size:
        raise ValueError("its tokenizer is missing, or is not this model's")
    # These scalings are there to take a model past its stated length.
    scaling = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    is_extended = scaling in ("dynamic", "linear", "yarn")
    limit = None if is_extended else getattr(config, "max_position_embeddings", None)
    if limit and prompt.numel() + new_tokens > limit:
        raise ValueError(
            f"it takes {limit} tokens in all, but the prompt has {prompt.numel()} "
            f"and --max-new-tokens is {new_tokens}"
        )
