"""Saves a random model in a published shape, for the other benchmarks' --model."""

from __future__ import annotations

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "Llama-7B": {"model_type": "llama", "vocab_size": 49152},  # with the tokenizer's vocabulary
    "Qwen3.5-0.8B": {
        **{"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584},
        **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
    "LFM2-350M": {
        **{"model_type": "lfm2", "hidden_size": 1024, "intermediate_size": 6656},
        **{"num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8},
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Gemma-4-E2B": {
        **{"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144},
        **{"num_hidden_layers": 35, "num_key_value_heads": 1, "num_kv_shared_layers": 20},
        **{"use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(**SHAPES[options.shape], eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
