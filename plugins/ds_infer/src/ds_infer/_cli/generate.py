"""Streaming a model's continuation, as one rank does it."""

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
from ds_accel import ops
from ds_accel.host import HostAccelerator
from ds_infer._cli.loading import DTYPES, load


class _TimedStreamer(transformers.TextStreamer):
    """`times` has the arrival of the prompt, and then of each token."""

    def __init__(self, tokenizer: Any, speaks: bool, skip_prompt: bool) -> None:
        super().__init__(
            tokenizer, skip_prompt, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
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
    tokenizer, prompt, model = load(options, ranks)
    torch.manual_seed(options.seed)
    streamer = _TimedStreamer(
        tokenizer, speaks=is_first and not options.json, skip_prompt=options.chat
    )
    sampling = {"temperature": options.temperature, "top_k": 0, "top_p": options.top_p or 1.0}
    # The flags decide how to decode; of the checkpoint's own settings, only its end tokens stay.
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    # A chat template ends each turn with the tokenizer's own.
    if (options.chat or not ends) and tokenizer.eos_token_id is not None:
        ends.append(tokenizer.eos_token_id)
    model.generation_config = transformers.GenerationConfig(eos_token_id=ends or None)  # type: ignore[no-untyped-call]
    tokens = model.generate(
        prompt.to(model.device),
        attention_mask=torch.ones_like(prompt, device=model.device),
        max_new_tokens=options.max_new_tokens,
        do_sample=bool(options.temperature),
        use_cache=True,
        streamer=streamer,
        **(sampling if options.temperature else {}),
    )[0].tolist()
    start, first, *later = streamer.times
    new_tokens = tokens[prompt.shape[1] :]
    report = {
        "text": tokenizer.decode(new_tokens if options.chat else tokens, **streamer.decode_kwargs),
        "new_tokens": new_tokens,
        "seconds_to_first_token": first - start,
        "tokens_per_second": len(later) / (later[-1] - first) if later else None,
        "device": accelerator.name,
        "kernel": ops.selected_kernel("grouped_attention", model.device, model.dtype),
        "dtype": next(name for name, dtype in DTYPES.items() if dtype == model.dtype),
        "quantize": options.quantize,
        "ranks": ranks,
    }
    if is_first and options.json:
        print(json.dumps(report, indent=2))
    elif is_first:
        speed = f", then {report['tokens_per_second']:.1f} tokens per second" if later else ""
        weights = f" with {options.quantize} weights" if options.quantize else ""
        setup = f"{report['kernel']}, {report['dtype']}{weights}, {ranks} rank{'s' * (ranks > 1)}"
        print(f"{(first - start) * 1e3:.0f} ms to first token{speed} ({setup})", file=sys.stderr)
