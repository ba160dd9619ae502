"""Loading the tokenizer, the prompt and the model that `ds-accel generate` is asked for."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file

import ds_infer
from ds_accel import DsAccelError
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
        base_name = _base_of_adapter(name) if find_adapter_config_file(name) else name
        config = transformers.AutoConfig.from_pretrained(base_name, trust_remote_code=False)
        if config.model_type not in FAMILIES:
            supported = ", ".join(FAMILIES)
            raise ValueError(f"its type is {config.model_type}, and not one of {supported}")
        has_tokenizer = base_name == name or has_file(name, "tokenizer_config.json")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name if has_tokenizer else base_name, trust_remote_code=False
        )
        prompt = _encode(tokenizer, options)
        _check_prompt(prompt, config, options.max_new_tokens)
        loader: Any = transformers.AutoModelForCausalLM
        model, found = loader.from_pretrained(
            base_name, dtype=DTYPES.get(options.dtype, "auto"), output_loading_info=True
        )
        if found["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {min(found['missing_keys'])}")
        if base_name != name:
            model = _merged(model, name)
        return tokenizer, prompt, ds_infer.accelerate(model, tensor_parallel=ranks > 1)
    except DsAccelError:
        raise
    except Exception as error:  # hubs, tokenizers and weight files each have their own
        cause = " ".join(str(error).split()) or type(error).__name__
        raise DsAccelError(f"cannot use {name}: {cause}") from None


def _check_folder(name: str, problem: str) -> None:
    if name.startswith((".", "/")) and not os.path.isdir(name):
        raise ValueError(problem)


def _base_of_adapter(name: str) -> str:
    if not find_spec("peft"):
        raise ValueError("it is an adapter, and merging it needs peft: pip install peft")
    import peft

    base_name = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    if not base_name or base_name == name:
        raise ValueError("its adapter_config.json names no other model as its base")
    _check_folder(base_name, f"it is an adapter for {base_name}, and there is no such folder")
    return str(base_name)


def _merged(model: Any, adapter: str) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # peft would leave them at zero
        return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()


def _encode(tokenizer: Any, options: argparse.Namespace) -> Tensor:
    if not options.chat:
        return torch.tensor([tokenizer(options.prompt).input_ids])
    if not tokenizer.chat_template:
        raise ValueError("its tokenizer has no chat template, which --chat needs")
    message = {"role": "user", "content": options.prompt}
    encoded = tokenizer.apply_chat_template([message], add_generation_prompt=True)
    return torch.tensor([encoded["input_ids"]])


def _check_prompt(prompt: Tensor, config: Any, new_tokens: int) -> None:
    if not prompt.numel() or int(prompt.max()) >= config.vocab_size:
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
