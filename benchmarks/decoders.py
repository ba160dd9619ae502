"""A model beside transformers and llama.cpp, on the same weights.

With --experts, the model is a random mixture of experts, and the peer is transformers alone.
"""

from __future__ import annotations

import argparse
import itertools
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
from ds_infer import _reading
from ds_infer._engine.paged import cache_bytes
from ds_infer._share import Share
from ds_models import families
from harness import AVX2_ONLY, race

TEXT = Path(__file__).parents[1] / "LICENSE"
AVX2_LIBRARY = Path(sys.prefix, "llama-avx2", "llama_cpp", "lib")  # `make bench` builds it
# Qwen3-30B-A3B's layers, but fewer of them, with a quarter of the experts
EXPERTS = Qwen3MoeConfig(
    **{"vocab_size": 32_000, "hidden_size": 2048, "num_hidden_layers": 6, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768},
    **{"num_experts": 32, "num_experts_per_tok": 8, "norm_topk_prob": True},
)

_FIRST_TOKENS = itertools.count(100)

Run = Callable[[], list[float]]  # gives the start, and the time of each new token
Contenders = dict[tuple[str, str], Run]  # by the format of the weights, and by name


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


def through_engine(engine: ds_infer.Engine, prompt: torch.Tensor, count: int) -> list[float]:
    """The prompt starts with another token each time, so that no cache has it."""
    tokens = [next(_FIRST_TOKENS), *prompt[0, 1:].tolist()]
    updates = engine.stream(tokens, max_new_tokens=count + 1, temperature=0, ignore_eos=True)
    return [time.perf_counter(), *(time.perf_counter() for _ in updates)]


def through_llama_cpp(peer: Any, prompt: torch.Tensor, count: int) -> list[float]:
    peer.reset()
    times, tokens = [time.perf_counter()], prompt.tolist()
    for _ in range(count + 1):
        tokens = peer.logits(tokens).argmax(-1).tolist()
        times.append(time.perf_counter())
    return times


def llama_cpp_contenders(plain: Any, prompt: torch.Tensor, options: Any) -> Contenders:
    import llama_cpp_peer  # only now, when the environment names the build to load

    if options.avx2 and llama_cpp_peer.uses_avx512():
        raise SystemExit(f"the llama.cpp in {AVX2_LIBRARY} was built with AVX-512")
    contenders: Contenders = {}
    context, expected = options.prompt + options.tokens + 1, plain(prompt[:, :8]).logits[:, -1]
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp_peer.write_gguf(options.model, floats := Path(folder, "model.gguf"))
        theirs = llama_cpp_peer.LlamaCpp(floats, 8, False, len(prompt)).logits(
            prompt[:, :8].tolist()
        )
        if torch.cosine_similarity(torch.tensor(theirs[:, 0]), expected.float()).mean() < 0.99:
            raise SystemExit("llama.cpp's logits are not this model's")
        for weights in options.weights:
            kind = llama_cpp_peer.KINDS.get(weights)
            path = floats if kind is None else llama_cpp_peer.quantize_gguf(floats, kind)
            for name, flash in {"llama.cpp": False, "llama.cpp, flash": True}.items():
                peer = llama_cpp_peer.LlamaCpp(path, context, flash, len(prompt))
                contenders[weights, name] = partial(through_llama_cpp, peer, prompt, options.tokens)
    return contenders


def load(options: Any) -> Any:
    if options.experts:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(EXPERTS, dtype=torch.bfloat16).eval()
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)


def bytes_per_step(model: Any, context: int) -> float:
    """The weights that one token uses, and a cache of `context` tokens."""
    config, total = model.config, 0.0
    for name, param in model.named_parameters():
        if "experts" in name:
            total += param.nbytes * config.num_experts_per_tok / len(param)
        elif "embed_tokens" not in name or (config.tie_word_embeddings and "per_layer" not in name):
            total += param.nbytes
    base, family = families.decoder_of(model)
    per_token, state = cache_bytes(_reading.read(base, family, Share())[0])
    return total + context * per_token + 2 * state


def bandwidth(data: torch.Tensor) -> float:
    """Bytes a second: the better of a sum and of a dot product, which reads two streams."""
    accelerator = ds_accel.get_accelerator()
    probes = {"sum": data.sum, "dot": lambda: torch.dot(*data)}
    return data.nbytes / min(race(probes, 5, finish=accelerator.synchronize).values())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--weights", nargs="+", choices=["bf16", "int8", "int4"], default=["bf16"])
    parser.add_argument("--engine", action="store_true", help="time Engine too, for one prompt")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--tokens", type=int, default=32, help="decoded after the first")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="hold everyone to AVX2")
    parser.add_argument("--no-transformers", action="store_true", help="in AVX2 it takes hours")
    options = parser.parse_args()
    hold_to_avx2(options.avx2)
    return options


def hold_to_avx2(is_wanted: bool) -> None:
    """It starts this script again."""
    if is_wanted and os.environ.get("DS_CPU_ISA") != "avx2":
        held = {**os.environ, **AVX2_ONLY, "LLAMA_CPP_LIB_PATH": str(AVX2_LIBRARY)}
        os.execve(sys.executable, [sys.executable, *sys.argv], held)


def prompt_for(options: Any) -> torch.Tensor:
    count = options.batch * options.prompt
    if options.experts:
        return torch.randint(EXPERTS.vocab_size, (options.batch, options.prompt))
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT.read_text()).input_ids
    return torch.tensor((tokens * count)[:count]).view(options.batch, -1)


def measure(
    contenders: Contenders, options: Any, device: torch.device
) -> tuple[dict[tuple[str, str], list[float]], float]:
    """Each one's median tokens a second in prefill and decoding, and the memory's bandwidth."""
    speeds: dict[tuple[str, str], list[tuple[float, float]]] = {key: [] for key in contenders}
    keys, data, limits = list(contenders), torch.rand(2, 2**27, device=device), []
    for round_number in range(options.rounds + 1):
        shift = round_number % len(keys)  # nobody always goes first
        for key in keys[shift:] + keys[:shift]:
            limits.append(bandwidth(data))  # here too, since neighbours on the host change it
            start, first, *_, last = contenders[key]()
            speeds[key].append((options.prompt / (first - start), options.tokens / (last - first)))
    medians = {  # the first round was the warm-up
        key: [options.batch * statistics.median(phase) for phase in zip(*rounds[1:], strict=True)]
        for key, rounds in speeds.items()
    }
    return medians, statistics.median(limits)


@torch.no_grad()
def main() -> None:
    options, accelerator = parse(), ds_accel.get_accelerator()
    transformers.utils.logging.disable_progress_bar()
    plain = load(options).to(accelerator.device())
    prompt, read = prompt_for(options).to(plain.device), {}
    contenders: Contenders = {}
    for weights in options.weights:
        ours = ds_infer.accelerate(
            load(options),
            capture_graph=plain.device.type == "cuda",
            quantize=None if weights == "bf16" else weights,
        )
        contenders[weights, "ds-accel"] = partial(through_generate, ours, prompt, options.tokens)
        if options.engine:
            engine = ds_infer.Engine(ours, speculate=False)
            contenders[weights, "ds-accel Engine"] = partial(
                through_engine, engine, prompt, options.tokens
            )
        read[weights] = bytes_per_step(ours, prompt.numel())  # llama.cpp's are the same size
    if "bf16" in options.weights and not options.no_transformers:
        run = partial(through_generate, plain, prompt, options.tokens)
        contenders["bf16", "transformers"] = run
    if plain.device.type == "cpu" and not options.experts:
        contenders |= llama_cpp_contenders(plain, prompt, options)

    medians, limit = measure(contenders, options, plain.device)
    print(
        f"{accelerator.device_description()}: torch reads {limit / 1e9:.1f} GB/s; tokens a second"
    )
    for (weights, name), (prefill, decode) in sorted(medians.items()):
        own_prefill, own_decode = medians[weights, "ds-accel"]
        rate = decode / options.batch * read[weights]
        print(
            f"{weights} {name:<17} prefill {prefill:6.1f}  decode {decode:5.1f}  "
            f"{rate / 1e9:4.1f} GB/s, {rate / limit:4.0%} of that"
            + f"  ours is {own_prefill / prefill:.2f}x and {own_decode / decode:.2f}x"
            * (name != "ds-accel")
        )


if __name__ == "__main__":
    main()
