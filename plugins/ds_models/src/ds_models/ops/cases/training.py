"""Conformance cases for the ops of fused training."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_accel.conformance import Case
from ds_accel.contracts import op_named

_WAVE = torch.arange(5 * 67.0).sin().view(5, 67)

RMS_NORM_BACKWARD = {
    "an odd size": Case(rows=3, hidden_size=67, eps=1e-6),
    "many rows": Case(rows=75, hidden_size=256, eps=1e-6),
    "one element": Case(rows=1, hidden_size=1, eps=0.5),
    "eps that matters": Case(x=_WAVE / 100, eps=1e-4),
    "a frozen weight": Case(rows=2, hidden_size=40, eps=1e-6, grad_weight=None),
}

_HEADS = {"batch": 2, "tokens": 5, "heads": 3}
ROTATE_HEADS = {
    f"{name}{', transposed' * transposed}": Case(transposed=transposed, **_HEADS, **sizes)
    for name, sizes in {
        "whole heads": {"tables": 1, "head_dim": 64, "rotary_dim": 64},
        "partial, with two tables": {
            "tables": 2,
            "head_dim": 45,
            "rotary_dim": 38,
        },
    }.items()
    for transposed in (False, True)
}

_GATES: dict[str, dict[str, Any]] = {
    "an odd size": {"rows": 17, "inner_size": 1031},
    "large gates": {"gate": _WAVE * 200},
}
GATED = {
    f"{name}, {activation}": Case(activation=activation, **given)
    for name, given in _GATES.items()
    for activation in ("silu", "gelu_tanh")
}

_LABELS = torch.tensor([0, 99, 100, 166, 167])  # on both sides of both ends of a slice
_SLICES: dict[str, dict[str, Any]] = {
    "an odd size": {"logits": _WAVE * 5, "softcap": 0.0},
    "a wide slice": {"columns": 4100, "softcap": 0.0},
    "a soft cap": {"logits": _WAVE**3 * 8, "softcap": 3.0},
}
_LABELLED: dict[str, Any] = {"labels": _LABELS, "first": 100}
_NONE_YET = torch.full((5,), -math.inf)
CROSS_ENTROPY_FORWARD = {
    **{name: Case(**_LABELLED, **given) for name, given in _SLICES.items()},
    "the first slice, with large logits": Case(
        **_LABELLED, logits=_WAVE * 100 - 500, softcap=0.0, log_sums=_NONE_YET
    ),
}
CROSS_ENTROPY_BACKWARD = {
    name: Case(**_LABELLED, **given, log_sums=torch.arange(6.0, 11))
    for name, given in _SLICES.items()
}


def _masks(tokens: int) -> Tensor:
    """Padding on the left; a window; packed sequences; and one that looks ahead."""
    row, column = torch.arange(tokens)[:, None], torch.arange(tokens)
    causal = column <= row
    packed = causal & (row // 67 == column // 67)
    ahead = (row + column) % 3 > 0
    return torch.stack([causal & (column >= 66), causal & (row - column < 7), packed, ahead])


def _first_keys(*rows: list[int], window: int = 2**30) -> Tensor:
    """Each row is given as the lengths of its sequences."""
    starts = [(n.cumsum(0) - n).repeat_interleave(n) for n in map(torch.tensor, rows)]
    return torch.stack(starts).maximum(torch.arange(sum(rows[0])) - window + 1)


def _attention(
    is_backward: bool, sizes: tuple[int, ...], size: float = 1, **visible: Tensor
) -> Callable[..., None]:
    def case(device: torch.device, dtype: torch.dtype) -> None:
        batch, tokens, heads, kv_heads, head_dim = sizes
        query = (torch.randn(batch, tokens, heads, head_dim) * size).to(dtype)
        key, value = torch.randn(2, batch, tokens, kv_heads, head_dim).to(dtype)
        values: dict[str, Any] = {"query": query, "key": key, "value": value}
        values["scale"] = head_dim**-0.5
        values |= visible or dict.fromkeys(["mask"])
        name = "varlen_attention" if "first_keys" in visible else "attention"
        op = op_named(f"{name}_forward")
        if is_backward:
            values |= {"out": torch.empty_like(query), "log_sums": torch.empty(query.shape[:3])}
            op.reference(*values.values())
            op = op_named(f"{name}_backward")
        slack = 6e-3 if dtype == torch.bfloat16 else 2e-5
        if dtype == torch.float16 and "first_keys" in visible:
            slack = 1e-3
        Case(slack=slack, **values).run(op, device, dtype)

    return case


def _attention_cases(is_backward: bool) -> dict[str, Callable[..., None]]:
    case = partial(_attention, is_backward)
    return {
        "causal, with one key head": case(sizes=(1, 131, 3, 1, 64)),
        "an odd head size": case(sizes=(3, 9, 2, 2, 35)),
        "two tokens": case(sizes=(1, 2, 2, 1, 8)),
        "large scores": case(size=12, sizes=(1, 70, 1, 1, 16)),
        "a mask for each sequence": case(sizes=(4, 75, 4, 2, 6), mask=_masks(75)),
        "one mask for the batch": case(sizes=(2, 130, 1, 1, 16), mask=_masks(130)[1:2]),
    }


def _varlen_cases(is_backward: bool) -> dict[str, Callable[..., None]]:
    case = partial(_attention, is_backward)
    return {
        "long and short sequences": case((1, 210, 2, 1, 64), first_keys=_first_keys([70, 1, 139])),
        "rows that differ, in an odd head size": case(
            (2, 9, 4, 2, 35), first_keys=_first_keys([9], [2, 1, 6])
        ),
        "a long head": case((1, 19, 2, 1, 272), first_keys=_first_keys([17, 2])),
        "a window, with large scores": case(
            (1, 150, 1, 1, 64), size=12, first_keys=_first_keys([140, 10], window=7)
        ),
    }


ATTENTION_FORWARD, ATTENTION_BACKWARD = map(_attention_cases, (False, True))
VARLEN_ATTENTION_FORWARD, VARLEN_ATTENTION_BACKWARD = map(_varlen_cases, (False, True))
