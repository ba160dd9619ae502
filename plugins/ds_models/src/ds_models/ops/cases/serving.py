"""Cases for the ops of a forward pass. Each is made when it runs, to follow the runner's seed."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ds_accel.conformance import Case
from ds_accel.contracts import op_named


def _run(op: str, device: torch.device, dtype: torch.dtype, **given: Any) -> None:
    Case(**given).run(op_named(op), device, dtype)


def _absent(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names)


_ROWS = ((1, 1), (3, 67), (2, 1024), (9, 4099))
ADD_LAYER_NORM = {f"{n} elements": Case(rows=rows, hidden_size=n, eps=0.01) for rows, n in _ROWS}
LAYER_NORM = {
    **ADD_LAYER_NORM,
    "a large mean": Case(x=torch.arange(2062.0).sin().view(2, -1) + 200, eps=0.01, slack=3e-4),
}
BIAS_GELU = {
    **{f"{n} elements": Case(rows=rows, hidden_size=n, slack=2e-6) for rows, n in _ROWS},
    "extremes": Case(x=torch.tensor([[-32768, -64, 0, 64, 32768, math.nan]]), slack=1e-7),
}
LINEAR = {  # on both sides of where a kernel may change its method or its tiles
    f"{rows} x {outputs} x {inputs}": Case(rows=rows, outputs=outputs, inputs=inputs)
    for rows, outputs, inputs in (
        *((1, 1, 1), (1, 131, 1031), (2, 7, 33), (3, 50, 64), (4, 13, 100), (7, 25, 70)),
        *((13, 1, 300), (30, 203, 515), (131, 40, 17)),
    )
}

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
SIGMOID_GATE = {
    "each element": Case(rows=3, size=1031, gates=1031),
    "each row": Case(rows=5, size=37, gates=1),
    "extremes": Case(gate=_EXTREMES, size=9, slack=1e-7),
}


def _rotation(*slots: int, **given: Any) -> Case:
    sizes = {"heads": 4, "kv_heads": 2, "blocks": 3, "block_size": 5, **given}
    return Case(slots=torch.tensor(slots), **sizes)


_NO_BIASES = _absent("query_bias", "key_bias", "value_bias")
_NO_NORMS = _absent("query_weight", "key_weight", "value_weight")
ROTATE_AND_STORE = {
    "one token, in many heads": _rotation(
        8, heads=34, head_dim=128, rotary_dim=128, **_NO_BIASES, **_NO_NORMS
    ),
    "biases and norms": _rotation(14, 0, 4, 5, head_dim=42, rotary_dim=42, eps=0.3, offset=1.0),
    "a partial rotation": _rotation(6, 7, 2, head_dim=80, rotary_dim=34, **_NO_NORMS),
    "interleaved heads": _rotation(3, 9, heads=2, head_dim=5, parts=3, rotation=None, **_NO_NORMS),
    "queries alone": _rotation(3, 9, head_dim=20, rotary_dim=20, key=None, value=None),
    "slots that do not exist": _rotation(15, 1, -1, head_dim=8, rotary_dim=8),
}


def _attend(
    sequences: list[tuple[int, int]],
    device: torch.device,
    dtype: torch.dtype,
    *,
    head_dim: int,
    heads: int = 3,
    kv_heads: int = 1,
    block_size: int = 32,
    is_padded: bool = False,
    alibi: bool = False,
    **given: Any,
) -> None:
    """Each sequence has a count of queries and of keys. Whatever is not to be read holds NaN."""
    counts, lengths = torch.tensor(sequences).T
    width = given.pop("table_width", int(lengths.max()) // block_size + 1)
    real = torch.arange(width * block_size) < lengths[:, None]
    if is_padded:  # on the left, within, and throughout
        real[0, : lengths[0] * 3 // 4] = real[1, 1::3] = real[2] = False
    table = torch.randperm(len(real) * width).view(-1, width)
    cache = torch.randn(2, table.numel(), kv_heads, block_size, head_dim)
    unseen = ~real.view(-1, 1, block_size, 1)[table.flatten().argsort()]
    given["keys"], given["values"] = cache.masked_fill(unseen, math.nan)
    if is_padded:
        table[1, 0] = -1
    given |= {"table": table, "starts": torch.cat([counts[:1] * 0, counts.cumsum(0)])}
    given |= {"lengths": lengths, "tokens": int(counts.sum()), "heads": heads}
    given |= {"positions": torch.where(real, real.cumsum(1) - 1, -1) if is_padded else None}
    given |= {"slopes": torch.linspace(0.3, 0, heads) if alibi else None}
    # Matrix units take the softmax's weights in about 16 bits.
    slack = 2e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    _run("paged_attention", device, dtype, **{"scale": head_dim**-0.5, "slack": slack, **given})


PAGED_ATTENTION = {
    "the first token": partial(_attend, [(1, 1)], head_dim=5, kv_heads=3),
    "one token after many": partial(_attend, [(1, 1100), (0, 0), (1, 3)], head_dim=16),
    "one token with ALiBi": partial(_attend, [(1, 71), (1, 64)], head_dim=160, alibi=True),
    "a few tokens in a window": partial(
        _attend, [(2, 640), (3, 9)], head_dim=16, heads=4, kv_heads=2, window=290
    ),
    "a prompt between two replies": partial(_attend, [(1, 40), (75, 75), (1, 130)], head_dim=64),
    "padded prompts with ALiBi": partial(
        _attend, [(21, 30)] * 3, head_dim=7, block_size=11, is_padded=True, alibi=True
    ),
    "a prompt longer than the window": partial(
        _attend, [(70, 100), (1, 5)], head_dim=34, heads=2, kv_heads=2, block_size=100, window=17
    ),
    "scores beyond the range of exp": partial(
        _attend, [(9, 69)], head_dim=16, scale=30.0, slack=4e-3
    ),
    "sequences that do not fit": partial(
        _attend, [(2, 33), (1, 32), (3, 2)], head_dim=8, table_width=1
    ),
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
