"""What the recurrent ops share: a flat list of sequences, and the slots of their states."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_accel.contracts import Input
from ds_models.ops import wide

STARTS = {"starts": Input("bounds", torch.int32)}
SLOTS = {
    "starts": Input("sequences + 1", torch.int32),
    "sources": Input("sequences", torch.int32),
    "targets": Input("tokens", torch.int32),
}
CHUNK = 64  # tokens that a reference takes at a time

Advance = Callable[
    [slice, Tensor], tuple[Tensor, Tensor]
]  # some tokens' result, and the next state


def scan(
    advance: Advance, starts: Tensor, states: Tensor, sources: Tensor, targets: Tensor
) -> Tensor:
    """The results of all the tokens. A chunk ends wherever a state is saved."""
    results, slots, saved = [], range(len(states)), targets.tolist()
    bounds = itertools.pairwise(starts.tolist())
    for (start, end), source in zip(bounds, sources.tolist(), strict=True):
        state = states[source].clone() if source in slots else torch.zeros_like(states[0])
        for token in range(start, end):
            if saved[token] in slots or token + 1 in (end, start + CHUNK):
                result, state = advance(slice(start, token + 1), state)
                results.append(result)
                start = token + 1
            if saved[token] in slots:
                states[saved[token]] = state
    return torch.cat(results)


def gradients(
    advance: Callable[..., tuple[Tensor, Tensor]],
    inputs: list[Tensor],
    starts: Tensor,
    state_shape: tuple[int, ...],
    grad: Tensor,
) -> Any:
    """Of sequences that start from zeros. `advance` takes the inputs before its own arguments."""
    states, none = wide(grad.new_zeros(1, *state_shape)), starts.new_full((len(grad),), -1)
    with torch.enable_grad():
        leaves = [wide(each.detach()).requires_grad_() for each in inputs]
        result = scan(partial(advance, *leaves), starts, states, starts[1:] * 0 - 1, none)
        return torch.autograd.grad(result, leaves, wide(grad))
