"""Small random models, for the sample jobs of `ds-accel check --full` and `ds-accel ops --for`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ds_models.pretrained import Pretrained

# A tenth of SmolLM2-135M's layers and vocabulary, so that its time is shared alike
_LLAMA = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 3, "vocab_size": 4928},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}
_TINY = {
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 272},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
}
_HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention"], "num_experts": 4},
    **{
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}


class Sample(NamedTuple):
    name: str
    model: str
    quantize: str | None = None
    is_exact: bool = False  # nothing is rounded to fewer than 32 bits


def samples(folder: Path, model: str | None, tiny: bool) -> Iterator[Sample]:
    """The user's model, or else random ones that between them call most ops."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if model:
        aside = " (whose layers call no ops, since it is of no family in `ds-accel models`)"
        yield Sample(model + aside * (not Pretrained(model).family), model)
        return
    llama = _saved(folder / "llama", "llama", torch.bfloat16, _TINY if tiny else _LLAMA)
    yield Sample("a random Llama", llama)
    # In 16 bits, a near tie would send a token to another expert than the reference does.
    hybrid = _saved(folder / "hybrid", "qwen3_5_moe_text", torch.float32, _TINY | _HYBRID)
    yield Sample("a random Qwen3.5 MoE", hybrid, is_exact=True)
    yield Sample("a random Llama in int4", llama, "int4")


def _saved(folder: Path, kind: str, dtype: torch.dtype, sizes: dict[str, Any]) -> str:
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=0)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        for name, param in model.named_parameters():  # so that every weight matters
            if "A_log" in name:
                param.data.uniform_(-4, 0)
            else:
                param.data.add_(torch.randn_like(param) * min(0.2, param.shape[-1] ** -0.5))
    model.to(dtype).save_pretrained(folder)
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")  # type: ignore[no-untyped-call]
    tokenizer.save_pretrained(folder)
    return str(folder)
