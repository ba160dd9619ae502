"""Calibration text that the model writes itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jinja2
import torch
from torch import Tensor

from ds_models.family import head_shape

LENGTH = 256  # tokens in a sequence
_CACHE_BYTES = 2**29
_MOST_AT_ONCE = 40
_MARK = "<what the user says>"


def sample(logits: Tensor) -> Tensor:
    """A token for each row, at temperature 1. It is much faster than `multinomial`."""
    totals = logits.float().softmax(-1).cumsum(-1)
    if not totals[..., -1].isfinite().all():
        raise ValueError("its logits are not finite, so it cannot be calibrated")
    drawn = torch.rand_like(totals[..., -1:]) * totals[..., -1:]
    return torch.searchsorted(totals, drawn)[..., 0].clamp_(max=logits.shape[-1] - 1)


def own_text(model: Any, tokenizer: Any, count: int, length: int) -> Iterator[Tensor]:
    """Every other sequence is a chat in which it plays both sides. The rest start anywhere."""
    config = model.config.get_text_config()
    _, kv_heads, head_dim = head_shape(config)
    cached = 2 * config.num_hidden_layers * kv_heads * head_dim * model.dtype.itemsize * length
    batches = math.ceil(count / max(1, min(_MOST_AT_ONCE, _CACHE_BYTES // cached)))
    batch = math.ceil(count / batches) if count else 1
    chat = _start_of_chat(tokenizer)[: length // 2]
    has_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    for first in range(0, count, batch):
        # Early tokens of a vocabulary are the common ones.
        words = torch.randint(
            min(len(tokenizer), config.vocab_size, 8000), (min(batch, count - first),)
        )
        plain = [[tokenizer.bos_token_id] * has_bos + [word] for word in words.tolist()]
        prompts = [chat if chat and n % 2 else each for n, each in enumerate(plain, first)]
        yield from _continued(model, prompts, length)


def _start_of_chat(tokenizer: Any) -> list[int]:
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
    except (ValueError, jinja2.TemplateError):  # it has no template, or one that wants more
        return []
    return list(tokenizer(text.partition(_MARK)[0], add_special_tokens=False).input_ids)


@torch.no_grad()
def _continued(model: Any, prompts: list[list[int]], length: int) -> Tensor:
    """Prompts go in a token at a time too, so that they need no padding."""
    tokens = torch.tensor([prompt + [-1] * (length - len(prompt)) for prompt in prompts])
    cache = None
    for place in range(1, length):
        output = model(input_ids=tokens[:, place - 1 : place], cache=cache, use_cache=True)
        cache, given = output.cache, tokens[:, place]
        tokens[:, place] = given.where(given >= 0, sample(output.logits[:, -1]))
    return tokens
