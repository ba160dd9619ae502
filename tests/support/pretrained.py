"""A tiny tied Llama with a tokenizer and a chat template, saved as the hub would have it."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<start>", "<end>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<start>' + message['role'] + '\n' + message['content'] + '<end>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)
WORDS = len(SPECIAL) + 256


def tiny_llama(seed=0, **options):
    """No world size divides its vocabulary, and every weight matters."""
    torch.manual_seed(seed)
    shape = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    rest = {"tie_word_embeddings": True, "initializer_range": 0.1, "max_position_embeddings": 512}
    model = LlamaForCausalLM(LlamaConfig(**shape | heads | tokens | rest | options))
    for param in model.parameters():
        if param.ndim == 1:
            param.data.normal_(1, 0.2)
    return model


def byte_tokenizer(template=TEMPLATE):
    symbols = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    names = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def save_tiny_model(folder, **options):
    tiny_llama(**options).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
