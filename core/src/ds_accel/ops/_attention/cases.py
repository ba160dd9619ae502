"""Cases for the attention ops, against row-by-row float64."""

from __future__ import annotations

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from ds_accel.conformance import Guards, require, require_close
from ds_accel.contracts import kernel_for

_SLOPES = (0.7, 0.0, 0.004)
_SCALE = 0.3


def _positions(length: int) -> Tensor:
    """Four sequences: whole, padded on the left, padded within and at the end, and empty."""
    mask = torch.ones(4, length, dtype=torch.bool)
    mask[1, : length * 3 // 4] = mask[2, 1::3] = mask[2, -1] = mask[3] = False
    return torch.where(mask, mask.cumsum(1) - 1, -1).int()


def _probabilities(scores: Tensor, positions: Tensor) -> Tensor:
    result = torch.zeros_like(scores, dtype=torch.float64)
    batch, heads, queries, length = scores.shape
    for row in itertools.product(range(batch), range(heads), range(queries)):
        places = positions[row[0], : length - queries + row[2] + 1]
        seen = (places >= 0).nonzero().view(-1)
        logits = scores[row][seen].double() * _SCALE + _SLOPES[row[1]] * places[seen].double()
        result[row][seen] = logits.softmax(0)
    return result


def _split(interleaved: bool, device: torch.device, dtype: torch.dtype) -> None:
    for tokens, head_dim, start in ((1, 64, 8), (4, 5, 2), (2, 80, 0)):
        guards, cache = Guards(device), torch.randn(2, 2, 3, 9, head_dim).to(dtype)
        qkv, bias = (
            torch.randn(2, tokens, 9 * head_dim).to(dtype),
            torch.randn(9 * head_dim).to(dtype),
        )
        exact = [torch.zeros(2, 3, tokens, head_dim, dtype=torch.float64), *cache.double()]
        outputs = guards.shaped(exact[0].to(dtype), *cache)
        kernel = kernel_for("split_qkv", device, dtype)
        kernel(*guards.shaped(qkv, bias), interleaved, *outputs, start)
        for index, piece in enumerate((qkv.double() + bias).split(head_dim, dim=2)):
            head, part = divmod(index, 3) if interleaved else divmod(index, 3)[::-1]
            exact[part][:, head].narrow(1, start if part else 0, tokens).copy_(piece)
        for name, ours, theirs in zip(("query", "keys", "values"), outputs, exact, strict=True):
            require_close(ours, theirs, name)
        guards.check()


def _softmax(spread: float, device: torch.device, dtype: torch.dtype) -> None:
    for queries, length in ((1, 1), (3, 3), (1, 2100)):
        guards, positions = Guards(device), _positions(length)
        scores = (spread * torch.randn(4, 3, queries, length)).to(dtype)
        ours, *biases = guards.shaped(scores, torch.tensor(_SLOPES), positions)
        kernel_for("masked_softmax", device, dtype)(ours, _SCALE, *biases)
        exact = _probabilities(scores, positions)
        require_close(ours, exact, f"length {length}", 1e-5 + 2e-7 * spread)
        require(not ours[3].any(), "a fully masked row is not zero")
        guards.check()


def _attend(spread: float, device: torch.device, dtype: torch.dtype) -> None:
    for length, head_dim in ((1, 64), (19, 5), (140, 80)):
        guards, positions = Guards(device), _positions(length)
        query = (spread * torch.randn(4, 3, 1, head_dim)).to(dtype)
        keys, values = torch.randn(2, 4, 3, length + 3, head_dim).to(dtype)
        keys *= spread
        weights = _probabilities(query.double() @ keys[:, :, :length].double().mT, positions)
        exact = (weights @ values[:, :, :length].double()).flatten(1)
        keys[:, :, length:] = values[:, :, length:] = math.nan  # the unused end of the cache
        *biases, out = guards.shaped(torch.tensor(_SLOPES), positions, (exact + 1).to(dtype))
        kernel = kernel_for("attend", device, dtype)
        kernel(*guards.shaped(query, keys, values), _SCALE, *biases, out)
        require_close(out, exact, f"length {length}", 1e-5 * spread)
        guards.check()


SPLIT_QKV = {"interleaved": partial(_split, True), "in thirds": partial(_split, False)}
MASKED_SOFTMAX = {"masks": partial(_softmax, 3), "large scores": partial(_softmax, 1e4)}
ATTEND = {"masks": partial(_attend, 1), "scores beyond fp16": partial(_attend, 200)}
