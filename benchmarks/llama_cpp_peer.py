"""llama.cpp, through its C interface, on the weights of a transformers Llama."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}  # its counterpart of each of our formats

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENT, ctypes.c_void_p())


def uses_avx512() -> bool:
    return b"AVX512" in llama_cpp.llama_print_system_info()


def write_gguf(model: Any, path: Path) -> None:
    """Matrices in bf16 and norms in fp32, as llama.cpp's own converter stores them."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, param in model.named_parameters():
        weight, stored = param.detach(), names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring elements, where transformers rotates the two halves.
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(stored, weight.float().numpy())
        else:
            data = weight.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(stored, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
