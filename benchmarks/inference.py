"""A random BLOOM of 335M parameters at batch 1, beside transformers, on the selected device."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import BloomConfig, BloomForCausalLM

import ds_accel
import ds_infer
from harness import race

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def decoder(model: Any, prompt: torch.Tensor, tokens: int) -> Callable[[], None]:
    """Greedy steps from the end of the prompt, to which the cache returns each time."""
    cache = model(prompt).cache

    def decode() -> None:
        token = prompt[:, -1:]
        for _ in range(tokens):
            token = model(token, cache=cache).logits.argmax(-1)
        cache.crop(-tokens)

    return decode


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="ours")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=64, help="tokens")
    parser.add_argument("--tokens", type=int, default=8, help="decoded in each timing")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    accelerator = ds_accel.get_accelerator()
    torch.manual_seed(0)
    config = BloomConfig(vocab_size=32_000, hidden_size=1024, n_layer=24, n_head=16)
    plain = BloomForCausalLM(config).to(accelerator.device()).eval()
    models = {"transformers fp32": plain, "transformers bf16": copy.deepcopy(plain).bfloat16()}
    for name in options.dtypes:
        models[f"ds-accel {name}"] = ds_infer.accelerate(copy.deepcopy(plain), dtype=DTYPES[name])
    prompt = torch.randint(32_000, (options.batch, options.prompt), device=plain.device)
    timing = {"settle": accelerator.synchronize, "finish": accelerator.synchronize}

    passes = {name: lambda model=model: model(prompt) for name, model in models.items()}
    prefill = race(passes, options.rounds, **timing)
    steps = {name: decoder(model, prompt, options.tokens) for name, model in models.items()}
    count = plain.num_parameters()
    probe = torch.ones(count // 2, device=plain.device)  # as many bytes as the bf16 weights
    steps["probe"] = lambda: [probe.sum() for _ in range(options.tokens)]
    decode = {k: t / options.tokens for k, t in race(steps, options.rounds, **timing).items()}

    bandwidth = probe.nbytes / decode["probe"]
    peer = min(decode["transformers fp32"], decode["transformers bf16"])
    print(f"{accelerator.device_description()}: sum() reads {bandwidth / 1e9:.1f} GB/s")
    for name, model in models.items():
        share = count * model.dtype.itemsize / decode[name] / bandwidth
        relative = prefill[name] / prefill["transformers fp32"]
        print(
            f"{name:<18} prefill {prefill[name] * 1e3:6.1f} ms ({relative:.2f} of fp32's time)  "
            f"decode {decode[name] * 1e3:5.1f} ms ({peer / decode[name]:.2f}x, {share:.0%} of that)"
        )


if __name__ == "__main__":
    main()
