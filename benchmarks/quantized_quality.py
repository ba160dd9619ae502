"""How far quantized models are from fp32, beside llama.cpp's Q8_0 and Q4_0 of the same weights."""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_infer
import llama_cpp_peer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WINDOW = 512

Logits = Callable[[Tensor], Tensor]  # for each token of one window


def windows_of(text: str, model: str, count: int) -> Tensor:
    """Spread evenly over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"the text has {len(tokens)} tokens, not {count} windows of {WINDOW}")
    return tokens.unfold(0, WINDOW, len(tokens) // count)[:count]


def through_forward(model: Any, window: Tensor) -> Tensor:
    return model(window[None].to(model.device), use_cache=False).logits[0].cpu()


def through_llama_cpp(peer: llama_cpp_peer.LlamaCpp, window: Tensor) -> Tensor:
    peer.reset()
    return torch.from_numpy(peer.logits([window.tolist()], only_last=False)[0])


def contenders_for(name: str) -> dict[str, tuple[Logits, int]]:
    """Each with the bytes of its weights. The first is the exact one."""
    load = partial(AutoModelForCausalLM.from_pretrained, name)
    exact = load(dtype=torch.float32)
    found = {"transformers fp32": (partial(through_forward, exact), exact.get_memory_footprint())}
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp_peer.write_gguf(name, path := Path(folder, "model.gguf"))
        for format in (None, *llama_cpp_peer.KINDS):
            ours, start = load(dtype=torch.bfloat16), time.perf_counter()
            size = ds_infer.accelerate(ours, quantize=format).get_memory_footprint()
            found[f"ds-accel {format or 'bf16'}"] = partial(through_forward, ours), size
            if format is not None:
                print(f"quantizing to {format} took {time.perf_counter() - start:.1f} s")
                kind = llama_cpp_peer.KINDS[format]
                file = llama_cpp_peer.quantize_gguf(path, kind)
                peer = llama_cpp_peer.LlamaCpp(file, WINDOW, flash_attention=False)
                found[f"llama.cpp {kind}"] = partial(through_llama_cpp, peer), peer.size
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    for model in options.models:
        print(model)
        contenders = contenders_for(model)
        totals = {name: torch.zeros(3, dtype=torch.float64) for name in contenders}
        for window in windows_of(text, model, options.windows):
            exact = None
            for name, (logits_of, _) in contenders.items():
                logs = logits_of(window)[:-1].double().log_softmax(-1)
                exact = logs if exact is None else exact
                divergence = (exact.exp() * (exact - logs)).sum(-1).mean()
                loss = -logs.gather(1, window[1:, None]).mean()
                agreement = (logs.argmax(-1) == exact.argmax(-1)).double().mean()
                totals[name] += torch.stack([divergence, loss, agreement]) / options.windows
        for name, (divergence, loss, agreement) in totals.items():
            print(
                f"{name:<18} {contenders[name][1] / 2**20:6.1f} MiB  KL {divergence:.5f}  "
                f"perplexity {math.exp(loss):.3f}  same top token {agreement:.1%}"
            )


if __name__ == "__main__":
    main()
