"""Conformance cases for the ops of recurrent layers."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ds_accel.conformance import Case


def _packed(*lengths: int) -> dict[str, Any]:
    return {"starts": torch.tensor([0, *itertools.accumulate(lengths)]), "tokens": sum(lengths)}


def _with_slots(lengths: list[int], sources: list[int], saved: dict[int, int]) -> dict[str, Any]:
    targets = torch.tensor([saved.get(token, -1) for token in range(sum(lengths))])
    return {**_packed(*lengths), "sources": torch.tensor(sources), "targets": targets, "slots": 6}


_STEP = _with_slots([1, 0, 1, 1], [2, 5, -1, 0], {0: 2, 1: 1, 2: 4})
_PROMPTS = _with_slots([2, 70, 3], [3, 0, 6], {0: 3, 1: 5, 32: 0, 71: 1, 73: 9, 74: 2})
_PACKED = _packed(35, 1, 0, 2, 67)

CAUSAL_CONV = {
    "one token each": Case(channels=300, width=4, activated=True, bias=None, **_STEP),
    "prompts, with states on the way": Case(channels=37, width=7, activated=False, **_PROMPTS),
    "a width of one": Case(channels=5, width=1, activated=True, **_STEP),
}
CAUSAL_CONV_BACKWARD = {
    "packed": Case(channels=133, width=4, activated=True, **_PACKED),
    "not activated": Case(channels=7, width=3, activated=False, bias=None, **_packed(2, 9)),
}

_ODD: dict[str, Any] = {"heads": 4, "key_heads": 2, "key_dim": 19, "value_dim": 7}
_WIDE: dict[str, Any] = {"heads": 1, "key_heads": 1, "key_dim": 32, "value_dim": 70}
# Heads that forget nothing, something, and everything at once
_RATES: dict[str, Any] = {"a_log": torch.tensor([-9.0, -2, 0, 5]), "slack": 2e-5}
_REPEATED: dict[str, Any] = {  # which makes a chunk's system as hard as it can be
    **{"heads": 1, "key_heads": 1, "key_dim": 8, "value_dim": 4, "slack": 5e-5},
    "qkv": torch.arange(20.0).sin() + torch.arange(75.0 * 20).cos().view(75, 20) / 8,
    **{"b": torch.full((75, 1), 4.0), "a_log": torch.tensor([-6.0])},
}
GATED_DELTA_RULE = {
    "one token each": Case(**_WIDE, **_STEP),
    "prompts, with states on the way": Case(**_ODD, **_RATES, **_PROMPTS),
    "keys that repeat": Case(**_REPEATED, **_with_slots([75], [-1], {74: 0})),
}
GATED_DELTA_RULE_BACKWARD = {
    "packed": Case(**_ODD, **_RATES, **_packed(35, 1, 0, 2)),
    "wide values": Case(**_WIDE, **_packed(18)),
    "keys that repeat": Case(**_REPEATED, **_packed(75)),
}
