"""How far quantized models are from fp32, beside llama.cpp's formats of the same weights.

IQ4_XS and Q4_K_M get an importance matrix from the text on which ours is calibrated. That needs
llama-imatrix and llama-quantize on the PATH, as from conda-forge's llama.cpp.
"""

from __future__ import annotations

import argparse
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import ds_accel
import ds_infer
import ds_models
import llama_cpp_peer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
CHATS = Path(__file__).parents[1] / "examples/chats.jsonl"
WINDOW = 512

Logits = Callable[[Tensor], Tensor]  # for each token of one window


def windows_of(model: str, count: int) -> dict[str, Tensor]:
    """Spread evenly over each text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    texts = {
        "prose": "\n".join(topics.values()),
        "code": inspect.getsource(argparse),
        "chats": "".join(tokenizer.apply_chat_template(chats, tokenize=False)),
    }
    tokens = {k: torch.tensor(tokenizer(v, verbose=False).input_ids) for k, v in texts.items()}
    return {k: v.unfold(0, WINDOW, max(WINDOW, len(v) // count))[:count] for k, v in tokens.items()}


def through_forward(model: Any, window: Tensor) -> Tensor:
    return model(window[None].to(model.device), use_cache=False).logits[0].cpu()


def through_llama_cpp(peer: llama_cpp_peer.LlamaCpp, window: Tensor) -> Tensor:
    peer.reset()
    return torch.from_numpy(peer.logits([window.tolist()], only_last=False)[0])


def calibrate(name: str, out: Path, text: Path) -> None:
    command = [sys.executable, "-m", "ds_accel", "quantize", "--model", name, "--out", out]
    start, process = time.perf_counter(), subprocess.Popen([*command, "--save-text", text])
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    print(f"the command took {time.perf_counter() - start:.0f} s and {peak:,.0f} MiB", flush=True)


def contenders(name: str, folder: Path, formats: list[str]) -> Iterator[tuple[str, Logits, int]]:
    """Each with the bytes of its weights."""

    def ours(label: str, source: str | Path, format: str | None) -> tuple[str, Logits, int]:
        start, model = time.perf_counter(), ds_models.load(source, torch.bfloat16, format)
        label += f", loaded in {time.perf_counter() - start:.1f} s"
        size = ds_infer.accelerate(model).get_memory_footprint()
        return f"ds-accel {label}", partial(through_forward, model), size

    def theirs(file: Path) -> tuple[str, Logits, int]:
        peer = llama_cpp_peer.LlamaCpp(file, WINDOW, flash_attention=False)
        return f"llama.cpp {file.stem}", partial(through_llama_cpp, peer), peer.size

    yield ours("calibrated", folder / "ours", None)
    llama_cpp_peer.write_gguf(name, whole := folder / "model.gguf")
    for format in formats:
        yield ours(format, name, format)
        yield theirs(llama_cpp_peer.quantize_gguf(whole, llama_cpp_peer.KINDS[format]))
    if not shutil.which("llama-imatrix"):
        print("there is no llama-imatrix, so IQ4_XS and Q4_K_M are left out")
        return
    run, matrix = partial(subprocess.run, check=True, capture_output=True), folder / "imatrix.gguf"
    options = ["--parse-special", "--no-ppl", "-c", "256", "-t", str(torch.get_num_threads())]
    run(["llama-imatrix", "-m", whole, "-f", folder / "text", "-o", matrix, *options])
    for kind in ("IQ4_XS", "Q4_K_M"):
        run(["llama-quantize", "--imatrix", matrix, whole, whole.with_stem(kind), kind])
        yield theirs(whole.with_stem(kind))


def compare(name: str, folder: Path, options: argparse.Namespace) -> None:
    texts, exact = windows_of(name, options.windows), ds_models.load(name, torch.float32)
    expected = {k: [through_forward(exact, w).log_softmax(1) for w in v] for k, v in texts.items()}
    del exact
    for label, logits_of, size in contenders(name, folder, options.formats):
        line, agreements = f"{label:<38}{size / 2**20:7.1f} MiB", []
        for text, windows in texts.items():
            divergences = []
            for window, wanted in zip(windows, expected[text], strict=True):
                found = logits_of(window).float().log_softmax(1)
                divergences.append((wanted.exp() * (wanted - found)).sum(1))
                agreements.append(found.argmax(1) == wanted.argmax(1))
            line += f"  {text} {torch.cat(divergences).mean():.4f}"
        print(f"{line}  same top token {torch.cat(agreements).float().mean():.1%}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS)
    add("--formats", nargs="+", default=["int8", "int4"], help="to round plainly too")
    add("--windows", type=int, default=4, help=f"of {WINDOW} tokens, from each text")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    ds_accel.get_accelerator().fast_fp32()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, str(n)) for n, name in enumerate(options.models)}
        for name, folder in folders.items():  # first, as a child's peak starts from this one's
            folder.mkdir()
            calibrate(name, folder / "ours", folder / "text")
        for name, folder in folders.items():
            print(name)
            compare(name, folder, options)


if __name__ == "__main__":
    main()
