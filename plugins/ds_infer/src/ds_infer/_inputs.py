"""Checking and embedding what a caller gives to `forward`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_infer._decoder import Decoder
from ds_models.family import Family, tables_of

# What generate() and the heads pass along, and which changes nothing here
_HARMLESS = {"cache_position", "num_items_in_batch"}
_FIXED = {"output_attentions": False, "output_router_logits": False, "is_causal": True}


class Embedded(NamedTuple):
    tokens: Tensor
    by_layer: Tensor | None


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _HARMLESS and value is not None and value is not _FIXED.get(name):
            setting = f"{name}={value}" if isinstance(value, bool) else name
            raise ValueError(f"{setting} is not supported by an accelerated model")


def embed(
    base: Any, decoder: Decoder, input_ids: Tensor | None, inputs_embeds: Tensor | None
) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    given: Any = inputs_embeds if input_ids is None else input_ids
    embedded: Tensor = given.to(decoder.device)
    if input_ids is not None:
        embedded = base.get_input_embeddings()(embedded)
    if embedded.ndim != 3 or not embedded.numel() or embedded.shape[2] != decoder.hidden_size:
        raise ValueError(
            "the input must be a batch of sequences of at least one token, "
            f"but its embedding has shape {tuple(embedded.shape)}"
        )
    return embedded


def embed_by_layer(
    base: Any, family: Family, decoder: Decoder, input_ids: Tensor | None, given: Tensor | None
) -> Tensor | None:
    if decoder.layer_embedding is None:
        return None
    if (input_ids is None) == (given is None):
        raise ValueError("give this model either input_ids, or inputs_embeds and per_layer_inputs")
    if input_ids is None:
        return given
    return tables_of(base, family)[1](input_ids.to(decoder.device))  # type: ignore[no-any-return]


def key_positions(mask: Tensor | None, embedded: Tensor, past: int) -> Tensor:
    """Each token's place in its sequence, or -1 for padding, as the attention ops take it."""
    shape = len(embedded), past + embedded.shape[1]
    if mask is None:
        return torch.arange(shape[1], dtype=torch.int32, device=embedded.device).expand(shape)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not a {type(mask).__name__}")
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, not {shape}: "
            "it must cover the cached tokens and the new ones"
        )
    real = mask.to(embedded.device) != 0
    return real.cumsum(1, dtype=torch.int32) * real - 1


def position_ids(given: Tensor | None, embedded: Tensor, past: int) -> Tensor:
    """With one row for all the sequences, or one for each."""
    batch, tokens, _ = embedded.shape
    if given is None:
        return torch.arange(past, past + tokens, device=embedded.device).unsqueeze(0)
    if given.ndim == 3:  # Qwen3.5 places a token along several axes, which differ only in an image
        if (given != given[0]).any():
            raise ValueError("an accelerated model takes text alone, and no image")
        given = given[0]
    if given.shape not in ((tokens,), (1, tokens), (batch, tokens)):
        raise ValueError(f"position_ids has shape {tuple(given.shape)}, not {(batch, tokens)}")
    return given.to(embedded.device).reshape(-1, tokens)


def refuse_packing(position_ids: Tensor) -> None:
    """Without a mask or a cache, transformers takes a break in the positions for a new sequence."""
    if (position_ids.diff() != 1).any():
        raise ValueError(
            "position_ids with a gap stand for packed sequences, which are not supported; "
            "pad them into a batch, or give an attention_mask if they are one sequence"
        )
