"""The ways in which a decoder knows where its tokens stand."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_infer._decoder import Decoder


class Positions(NamedTuple):
    """Where a pass's tokens stand, in each form that a step may take."""

    of_keys: Tensor  # with the cached tokens
    rotations: list[tuple[Tensor, Tensor]]
    query_scales: Tensor | None


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two; further heads fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
    return [2 ** (-8 * step / whole) for step in steps]


def add_learned(
    base: Any, embedded: Tensor, past: int, position_ids: Tensor, token_type_ids: Tensor | None
) -> Tensor:
    limit = base.wpe.num_embeddings
    if past + embedded.shape[1] > limit and (end := int(position_ids.max()) + 1) > limit:
        raise ValueError(f"this model takes at most {limit} tokens, not {end}")
    total: Tensor = embedded.float() + base.wpe(position_ids)
    if token_type_ids is not None:
        total = total + base.wte(token_type_ids.to(embedded.device))
    if total.shape != embedded.shape:
        raise ValueError("position_ids and token_type_ids must have the shape of the input")
    return total


def rotations(module: Any, decoder: Decoder, position_ids: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Cosines and sines in float32, from the model's own module, which knows every scaling."""
    like = position_ids.new_empty(0, dtype=torch.float32)
    found = [module(like, position_ids, *kind.arguments) for kind in decoder.rotary_kinds]
    for (cos, _), (_, head_dim) in zip(found, decoder.rotary_kinds, strict=True):
        if cos.shape[-1] > head_dim or cos.shape[-1] % 2:
            raise ValueError(f"{cos.shape[-1]} rotary elements do not fit a head_dim of {head_dim}")
    return found


def restore_frequencies(base: Any) -> None:
    """`to()` rounds the rotary frequencies to 16 bits too, which spoils distant positions."""
    rotary = getattr(base, "rotary_emb", None)
    if not type(rotary).__module__.startswith("transformers.") or rotary is None:
        return
    rounded = {name: b for name, b in rotary.named_buffers() if b.dtype.itemsize < 4}
    if rounded:
        with torch.device("cpu"):
            fresh = type(rotary)(base.config)
        for name, buffer in rounded.items():
            exact = getattr(fresh, name).to(buffer.device)
            if torch.equal(exact.to(buffer.dtype), buffer):  # or else the user has changed them
                setattr(rotary, name, exact)
