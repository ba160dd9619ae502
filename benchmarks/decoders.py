"""A pretrained Llama in bf16 at batch 1, beside transformers and llama.cpp on the same weights.

With --experts, the model is a random mixture of experts, and the peer is transformers alone.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

import ds_accel
import ds_infer
from harness import AVX2_ONLY, race

TEXT = Path(__file__).parents[1] / "LICENSE"
AVX2_LIBRARY = Path(sys.prefix, "llama-avx2", "llama_cpp", "lib")  # `make bench` builds it
# Qwen3-30B-A3B's layers, but fewer of them, with a quarter of the experts
EXPERTS = Qwen3MoeConfig(
    **{"vocab_size": 32_000, "hidden_size": 2048, "num_hidden_layers": 6, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768},
    **{"num_experts": 32, "num_experts_per_tok": 8, "norm_topk_prob": True},
)

Contender = Callable[[], list[float]]  # gives the start, and the time of each new token


class Clock:
    """A streamer, which `generate` gives the prompt and then each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[1]


def through_generate(model: Any, prompt: torch.Tensor, count: int) -> list[float]:
    clock, mask = Clock(), torch.ones_like(prompt)
    options = {"max_new_tokens": count + 1, "do_sample": False, "eos_token_id": None}
    model.generate(prompt, attention_mask=mask, streamer=clock, **options)
    return clock.times


def through_llama_cpp(peer: Any, prompt: torch.Tensor, count: int) -> list[float]:
    peer.reset()
    times, tokens = [time.perf_counter()], prompt[0].tolist()
    for _ in range(count + 1):
        tokens = [int(peer.last_logits(tokens).argmax())]
        times.append(time.perf_counter())
    return times


def llama_cpp_contenders(plain: Any, prompt: torch.Tensor, options: Any) -> dict[str, Contender]:
    import llama_cpp_peer  # only now, when the environment names the build to load

    if options.avx2 and llama_cpp_peer.uses_avx512():
        raise SystemExit(f"the llama.cpp in {AVX2_LIBRARY} was built with AVX-512")
    contenders: dict[str, Contender] = {}
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp_peer.write_gguf(plain, path := Path(folder, "model.gguf"))
        context, threads = options.prompt + options.tokens + 1, torch.get_num_threads()
        for name, flash in {"llama.cpp": False, "llama.cpp, flash": True}.items():
            peer = llama_cpp_peer.LlamaCpp(path, context, threads, flash)
            contenders[name] = partial(through_llama_cpp, peer, prompt, options.tokens)
    theirs = torch.tensor(peer.last_logits(prompt[0, :32].tolist()))
    if torch.cosine_similarity(theirs, plain(prompt[:, :32]).logits[0, -1].float(), 0) < 0.99:
        raise SystemExit("llama.cpp's logits are not this model's")
    return contenders


def load(options: Any) -> Any:
    if options.experts:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(EXPERTS, dtype=torch.bfloat16).eval()
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)


def bytes_per_token(model: Any, context: int) -> float:
    """The weights that one token uses, and the cache."""
    config, total = model.config, 0.0
    for name, param in model.named_parameters():
        if "experts" in name:
            total += param.nbytes * config.num_experts_per_tok / len(param)
        elif "embed_tokens" not in name or config.tie_word_embeddings:
            total += param.nbytes
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return total + context * per_token * model.dtype.itemsize


def bandwidth(data: torch.Tensor) -> float:
    """Bytes a second: the better of a sum and of a dot product, which reads two streams."""
    accelerator = ds_accel.get_accelerator()
    probes = {"sum": data.sum, "dot": lambda: torch.dot(*data)}
    return data.nbytes / min(race(probes, 5, finish=accelerator.synchronize).values())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--tokens", type=int, default=32, help="decoded after the first")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="hold everyone to AVX2")
    parser.add_argument("--no-transformers", action="store_true", help="in AVX2 it takes hours")
    options = parser.parse_args()
    if options.avx2 and os.environ.get("DS_CPU_ISA") != "avx2":
        held = {**os.environ, **AVX2_ONLY, "LLAMA_CPP_LIB_PATH": str(AVX2_LIBRARY)}
        os.execve(sys.executable, [sys.executable, *sys.argv], held)
    return options


@torch.no_grad()
def main() -> None:
    options, accelerator = parse(), ds_accel.get_accelerator()
    transformers.utils.logging.disable_progress_bar()
    plain = load(options).to(accelerator.device())
    if options.experts:
        prompt = torch.randint(EXPERTS.vocab_size, (1, options.prompt))
    else:
        tokens = AutoTokenizer.from_pretrained(options.model)(TEXT.read_text()).input_ids
        prompt = torch.tensor([(tokens * options.prompt)[: options.prompt]])
    prompt = prompt.to(plain.device)
    ours = ds_infer.accelerate(load(options), capture_graph=plain.device.type == "cuda")
    models = {"ds-accel": ours} | ({} if options.no_transformers else {"transformers": plain})
    contenders: dict[str, Contender] = {
        name: partial(through_generate, model, prompt, options.tokens)
        for name, model in models.items()
    }
    if plain.device.type == "cpu" and not options.experts:
        contenders |= llama_cpp_contenders(plain, prompt, options)

    speeds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    names, data, limits = list(contenders), torch.rand(2, 2**27, device=plain.device), []
    for round_number in range(options.rounds + 1):
        shift = round_number % len(names)  # nobody always goes first
        for name in names[shift:] + names[:shift]:
            limits.append(bandwidth(data))  # here too, since neighbours on the host change it
            start, first, *_, last = contenders[name]()
            speeds[name].append((options.prompt / (first - start), options.tokens / (last - first)))
    # The first round was the warm-up.
    medians = {n: list(map(statistics.median, zip(*s[1:], strict=True))) for n, s in speeds.items()}

    limit, read = statistics.median(limits), bytes_per_token(plain, options.prompt)
    print(
        f"{accelerator.device_description()}: torch reads {limit / 1e9:.1f} GB/s; tokens a second"
    )
    for name, (prefill, decode) in medians.items():
        leads = [mine / its for mine, its in zip(medians["ds-accel"], medians[name], strict=True)]
        print(
            f"{name:<17} prefill {prefill:6.1f}  decode {decode:5.1f}  "
            f"{decode * read / 1e9:4.1f} GB/s, {decode * read / limit:4.0%} of that"
            + f"  ours is {leads[0]:.2f}x and {leads[1]:.2f}x"
            * (name != "ds-accel")
        )


if __name__ == "__main__":
    main()
