"""Checking and embedding what a caller gives to `forward`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# What generate() and the heads pass along, and which changes nothing here
_HARMLESS = {"cache_position", "num_items_in_batch"}
_FIXED = {"output_attentions": False, "is_causal": True}


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and value is not _FIXED.get(name):
            setting = f"{name}={value}" if isinstance(value, bool) else name
            raise ValueError(f"{setting} is not supported by an accelerated model")


def embed(base: Any, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    table = base.get_input_embeddings()
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    given: Any = inputs_embeds if input_ids is None else input_ids
    embedded: Tensor = given.to(table.weight.device)
    if input_ids is not None:
        embedded = table(embedded)
    if embedded.ndim != 3 or not embedded.numel() or embedded.shape[2] != table.weight.shape[1]:
        raise ValueError(
            "the input must be a batch of sequences of at least one token, "
            f"but its embedding has shape {tuple(embedded.shape)}"
        )
    return embedded


def key_positions(mask: Tensor | None, embedded: Tensor, past: int) -> Tensor:
    """Each token's place in its sequence, or -1 for padding, as the attention ops take it."""
    shape = len(embedded), past + embedded.shape[1]
    if mask is None:
        return torch.arange(shape[1], dtype=torch.int32, device=embedded.device).repeat(shape[0], 1)
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, not {shape}: "
            "it must cover the cached tokens and the new ones"
        )
    real = mask.to(embedded.device) != 0
    return (real.cumsum(1, dtype=torch.int32) * real - 1).contiguous()


def add_gpt2_embeddings(
    base: Any,
    embedded: Tensor,
    past: int,
    position_ids: Tensor | None,
    token_type_ids: Tensor | None,
) -> Tensor:
    device, tokens, limit = embedded.device, embedded.shape[1], base.wpe.num_embeddings
    end = (
        past + tokens
        if position_ids is None or past + tokens <= limit
        else int(position_ids.max()) + 1
    )
    if end > limit:
        raise ValueError(f"this model takes at most {limit} tokens, not {end}")
    if position_ids is None:
        position_ids = torch.arange(past, end, device=device)
    total = embedded.float() + base.wpe(position_ids.to(device))
    if token_type_ids is not None:
        total = total + base.wte(token_type_ids.to(device))
    if total.shape != embedded.shape:
        raise ValueError("position_ids and token_type_ids must have the shape of the input")
    return total  # type: ignore[no-any-return]


def refuse_packing(position_ids: Tensor | None) -> None:
    """Without a mask or a cache, transformers takes a break in the positions for a new sequence."""
    if position_ids is not None and (position_ids.diff() != 1).any():
        raise ValueError("packed sequences are not supported; pad them into a batch")
