"""llama.cpp, through its C interface, on the weights of a transformers model."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from huggingface_hub import snapshot_download

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}  # its counterpart of each of our formats

_CONVERTER = Path(sys.prefix, "llama-source", "convert_hf_to_gguf.py")  # `make bench` unpacks it
_FILES = ["*.json", "*.txt", "model*.safetensors"]
_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENT, ctypes.c_void_p())


def uses_avx512() -> bool:
    return b"AVX512" in llama_cpp.llama_print_system_info()


def write_gguf(name: str, path: Path) -> None:
    """With llama.cpp's own converter, in bf16."""
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=_FILES)
    command = [sys.executable, _CONVERTER, folder, "--outtype", "bf16", "--outfile", path]
    # A random Qwen3.5 has no head for guessing tokens, which the converter would look for.
    is_qwen = "qwen3_5" in Path(folder, "config.json").read_text()
    subprocess.run([*command, *["--no-mtp"] * is_qwen], check=True, capture_output=True)


def quantize_gguf(source: Path, kind: str) -> Path:
    """With llama.cpp's own quantizer and its defaults. `kind` is a name such as Q4_0."""
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_stem(kind)
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError("llama_model_quantize failed")
    return target


class LlamaCpp:
    """`context` is the most tokens in each of `batch` sequences."""

    def __init__(self, path: Path, context: int, flash_attention: bool, batch: int = 1) -> None:
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = -(-context // 256) * 256 * batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type, settings.n_seq_max = int(flash_attention), batch
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch, self._past = llama_cpp.llama_batch_init(context * batch, 0, 1), [0] * batch
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self.size: int = llama_cpp.llama_model_size(self._model)  # the weights' bytes

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._past = [0] * len(self._past)

    def logits(self, sequences: list[list[int]], only_last: bool = True) -> np.ndarray:
        """As `[sequence, token, word]`. The tokens follow those given since `reset`."""
        return self.step(dict(enumerate(sequences)), only_last)

    def step(self, sequences: dict[int, list[int]], only_last: bool = True) -> np.ndarray:
        """The same for any of the sequences, by their numbers."""
        batch, at = self._batch, 0
        for number, tokens in sequences.items():
            for place, token in enumerate(tokens):
                batch.token[at], batch.pos[at] = token, self._past[number] + place
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
                batch.logits[at] = not only_last or place == len(tokens) - 1
                at += 1
            self._past[number] += len(tokens)
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = len(sequences), 1 if only_last else len(tokens), self._words
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
