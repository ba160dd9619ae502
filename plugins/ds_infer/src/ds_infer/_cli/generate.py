"""Loading a model, and streaming its continuation, as one rank does it."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import ds_accel
import ds_infer
from ds_accel import DsAccelError, ops
from ds_accel.host import HostAccelerator

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class _TimedStreamer(transformers.TextStreamer):
    """`times` has the arrival of the prompt, and then of each token."""

    def __init__(self, tokenizer: Any, speaks: bool) -> None:
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.times: list[float] = []
        self._speaks = speaks

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._speaks:
            print(text, end="\n" * stream_end, flush=True)


def generate(options: argparse.Namespace) -> None:
    accelerator, ranks = ds_accel.get_accelerator(), int(os.environ.get("WORLD_SIZE", "1"))
    is_first = os.environ.get("RANK", "0") == "0"
    if isinstance(accelerator, HostAccelerator) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), accelerator.core_count()))
    tokenizer, prompt, model = _load(options, ranks)
    torch.manual_seed(options.seed)
    streamer = _TimedStreamer(tokenizer, speaks=is_first and not options.json)
    sampling = {"temperature": options.temperature, "top_k": 0} if options.temperature else {}
    # The flags decide how to decode; of the checkpoint's own settings, only its end tokens stay.
    ends = model.generation_config.eos_token_id
    model.generation_config = transformers.GenerationConfig(eos_token_id=ends)  # type: ignore[no-untyped-call]
    tokens = model.generate(
        prompt.to(model.device),
        attention_mask=torch.ones_like(prompt, device=model.device),
        max_new_tokens=options.max_new_tokens,
        do_sample=bool(sampling),
        use_cache=True,
        streamer=streamer,
        **sampling,
    )[0].tolist()
    start, first, *later = streamer.times
    report = {
        "text": tokenizer.decode(tokens, **streamer.decode_kwargs),
        "new_tokens": tokens[prompt.shape[1] :],
        "seconds_to_first_token": first - start,
        "tokens_per_second": len(later) / (later[-1] - first) if later else None,
        "device": accelerator.name,
        "kernel": ops.selected_kernel("attend", model.device, model.dtype),
        "dtype": next(name for name, dtype in _DTYPES.items() if dtype == model.dtype),
        "ranks": ranks,
    }
    if is_first and options.json:
        print(json.dumps(report, indent=2))
    elif is_first:
        speed = f", then {report['tokens_per_second']:.1f} tokens per second" if later else ""
        setup = f"{report['kernel']}, {report['dtype']}, {ranks} rank{'s' * (ranks > 1)}"
        print(f"{(first - start) * 1e3:.0f} ms to first token{speed} ({setup})", file=sys.stderr)


def _load(options: argparse.Namespace, ranks: int) -> tuple[Any, Tensor, Any]:
    """The config and the prompt are checked first, since the weights may be a long download."""
    logging: Any = transformers.utils.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        logging.disable_progress_bar()
    name = os.path.expanduser(options.model)
    try:
        if name.startswith((".", "/")) and not os.path.isdir(name):
            raise ValueError("there is no such folder")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ("bloom", "gpt2"):
            raise ValueError(f"it is a {config.model_type} model, not a BLOOM or a GPT-2")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
        _check_prompt(prompt, config, options.max_new_tokens)
        loader: Any = transformers.AutoModelForCausalLM
        model, found = loader.from_pretrained(
            name, dtype=_DTYPES.get(options.dtype, "auto"), output_loading_info=True
        )
        if found["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {min(found['missing_keys'])}")
        return tokenizer, prompt, ds_infer.accelerate(model, tensor_parallel=ranks > 1)
    except DsAccelError:
        raise
    except Exception as error:  # hubs, tokenizers and weight files each have their own
        cause = " ".join(str(error).split()) or type(error).__name__
        raise DsAccelError(f"cannot use {name}: {cause}") from None


def _check_prompt(prompt: Tensor, config: Any, new_tokens: int) -> None:
    if not prompt.numel() or int(prompt.max()) >= config.vocab_size:
        raise ValueError("its tokenizer is missing, or is not this model's")
    limit = getattr(config, "n_positions", None)
    if limit and prompt.numel() + new_tokens > limit:
        raise ValueError(
            f"it takes {limit} tokens in all, but the prompt has {prompt.numel()} "
            f"and --max-new-tokens is {new_tokens}"
        )
