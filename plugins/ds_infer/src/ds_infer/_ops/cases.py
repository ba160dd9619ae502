"""Conformance cases. Each is made when it runs, so that it follows the runner's seed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_accel.conformance import Case
from ds_accel.contracts import op_named

_Check = Callable[[torch.device, torch.dtype], None]


def _run(op: str, device: torch.device, dtype: torch.dtype, **given: Any) -> None:
    Case(**given).run(op_named(op), device, dtype)


def _absent(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names)


_PLAIN_NORM = _absent("x_bias", "x_weight")
ADD_RMS_NORM = {
    "a residual": Case(rows=3, hidden_size=67, eps=1e-5, **_PLAIN_NORM),
    "nothing to add": Case(rows=1, hidden_size=960, eps=0.5, x=None, **_PLAIN_NORM),
    "a bias, in long rows": Case(rows=5, hidden_size=4100, eps=1e-6, x_weight=None),
    "two norms with an offset": Case(rows=2, hidden_size=5, eps=0.1, x_eps=0.7, offset=1.0),
    "values whose squares pass the range of fp16": Case(
        residual=torch.tensor([[3e4, -5e4, 1.0], [0, 0, 0]]), eps=1e-6, x=None, **_PLAIN_NORM
    ),
}

_NO_GATE_BIASES = _absent("gate_bias", "up_bias")
_EXTREMES = torch.tensor([[-6e4, -100, -20, -1e-3, 0, 20, 100, 1e3, math.nan]])
GATED_ACTIVATION = {
    "silu": Case(rows=7, inner_size=2563, **_NO_GATE_BIASES),
    "the tanh GELU, with biases": Case(rows=3, inner_size=37, activation="gelu_tanh"),
    **{
        f"{activation} at extremes": Case(
            gate=_EXTREMES, activation=activation, slack=1e-7, **_NO_GATE_BIASES
        )
        for activation in ("silu", "gelu_tanh")
    },
}


def _rotation(past: int, **given: Any) -> _Check:
    sizes = {"batch": 2, "tokens": 3, "heads": 4, "kv_heads": 2, "capacity": 9, **given}
    return partial(_run, "rotate_and_cache", past=torch.tensor(past), **sizes)


_NO_BIASES = _absent("query_bias", "key_bias", "value_bias")
_NO_NORMS = _absent("query_weight", "key_weight")
ROTATE_AND_CACHE = {
    "one token, in many heads": _rotation(
        8, batch=1, tokens=1, heads=34, head_dim=128, rotary_dim=128, **_NO_BIASES, **_NO_NORMS
    ),
    "biases and norms": _rotation(2, head_dim=42, rotary_dim=42, eps=0.3, offset=1.0),
    "a partial rotation after dropped tokens": _rotation(
        106, dropped=100, head_dim=80, rotary_dim=34, **_NO_NORMS
    ),
    "interleaved heads": _rotation(0, heads=2, head_dim=5, parts=3, rotation=None, **_NO_NORMS),
    "tokens past the end": _rotation(7, head_dim=8, rotary_dim=8),
    "tokens before the start": _rotation(3, dropped=4, head_dim=8, rotary_dim=8),
}


def _positions(batch: int, span: int, length: int) -> Tensor:
    """Sequences that are whole, padded on the left, padded within and at the end, and empty."""
    real = torch.ones(4, span, dtype=torch.bool)
    real[1, : length * 3 // 4] = real[2, 1::3] = real[2, length - 1] = real[3] = False
    return torch.where(real, real.cumsum(1) - 1, -1)[:batch]


def _attend(
    device: torch.device,
    dtype: torch.dtype,
    *,
    past: int,
    tokens: int,
    head_dim: int,
    batch: int = 4,
    heads: int = 3,
    kv_heads: int = 1,
    dropped: int = 0,
    spare: int = 3,
    alibi: bool = False,
    **given: Any,
) -> None:
    """Padding and unused slots hold NaN, as memory that was never written may."""
    used = past + tokens - dropped
    positions = _positions(batch, past + tokens + 5, past + tokens)
    unseen = (positions[:, dropped:] < 0) | (torch.arange(used + 5) >= used)
    cache = torch.randn(2, batch, kv_heads, used + 5, head_dim)
    keys, values = cache.masked_fill(unseen[:, None, :, None], math.nan)[..., : used + spare, :]
    given |= {"keys": keys, "values": values, "positions": positions, "past": torch.tensor(past)}
    given |= {"tokens": tokens, "heads": heads, "dropped": dropped}
    given |= {"slopes": torch.linspace(0.3, 0, heads) if alibi else None}
    # Matrix units take the softmax's weights in about 16 bits.
    slack = 2e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    _run("grouped_attention", device, dtype, **{"scale": head_dim**-0.5, "slack": slack, **given})


GROUPED_ATTENTION = {
    name: partial(_attend, **sizes)
    for name, sizes in dict[str, dict[str, Any]](
        {
            "the first token": {"past": 0, "tokens": 1, "head_dim": 5, "kv_heads": 3},
            "one token after many": {"past": 400, "tokens": 1, "head_dim": 64, "batch": 2},
            "one token with ALiBi": {"past": 70, "tokens": 1, "head_dim": 160, "alibi": True},
            "a few tokens in a window": {
                **{"past": 340, "tokens": 2, "head_dim": 16, "heads": 4, "kv_heads": 2},
                **{"dropped": 20, "window": 290, "batch": 3},
            },
            "a prompt": {"past": 0, "tokens": 75, "head_dim": 64, "batch": 2, "spare": 0},
            "a prompt with ALiBi": {"past": 9, "tokens": 21, "head_dim": 7, "alibi": True},
            "a prompt longer than the window": {
                **{"past": 30, "tokens": 70, "head_dim": 34, "heads": 2, "kv_heads": 2},
                **{"dropped": 8, "window": 17, "batch": 3},
            },
            "scores beyond the range of exp": {
                **{"past": 60, "tokens": 9, "head_dim": 16, "batch": 1},
                **{"scale": 30.0, "slack": 4e-3},
            },
            "tokens past the end": {"past": 4, "tokens": 2, "head_dim": 8, "spare": -1},
        }
    ).items()
}

_TIES = torch.tensor([[1, 3, 3, -math.inf, 3], [0, 0, 0, 0, 0], [1, 2, math.nan, 4, 0]])
TOP_K_ROUTING = {
    "two of eight": Case(rows=5, experts=8, top_k=2, renormalize=True),
    "many experts, not renormalized": Case(rows=3, experts=131, top_k=7, renormalize=False),
    "ties, and logits that are not finite": Case(logits=_TIES, top_k=5, renormalize=True),
}


def _mix(
    device: torch.device,
    dtype: torch.dtype,
    *,
    sizes: tuple[int, int, int, int, int],
    activation: str = "silu",
    last_choice: int | None = None,
) -> None:
    rows, top_k, experts, hidden_size, inner_size = sizes
    # The first expert is so popular that it gets a matrix product, and the last gets no token.
    chosen = (torch.rand(rows, experts) + torch.linspace(0, 1.5, experts)).argsort(1)[:, :top_k]
    if last_choice is not None:
        chosen[-1, -1] = last_choice
    _run(
        "gated_experts",
        device,
        dtype,
        gate_up=torch.randn(experts, 2 * inner_size, hidden_size) * hidden_size**-0.5,
        down=torch.randn(experts, hidden_size, inner_size),
        chosen=chosen,
        activation=activation,
        slack=max(1e-5, 2 * torch.finfo(dtype).eps),
    )


GATED_EXPERTS = {
    "one token": partial(_mix, sizes=(1, 2, 5, 96, 64)),
    "a prompt, in odd sizes": partial(_mix, sizes=(45, 3, 6, 37, 51), activation="gelu_tanh"),
    "an index past the last expert": partial(_mix, sizes=(3, 2, 3, 16, 8), last_choice=3),
    "a negative index, in a prompt": partial(_mix, sizes=(20, 2, 3, 16, 8), last_choice=-1),
}
