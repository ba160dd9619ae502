"""A mixture of experts: choosing each token's experts, and running them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ds_accel.contracts import Input, Op, Output, Scalar
from ds_models.ops.rowwise import KNOWN_ACTIVATION, activated

MAX_EXPERTS = 4096  # kernels keep a row of logits on the stack, or in registers
FEW_ENOUGH = {
    f"experts <= {MAX_EXPERTS}": f"there may be {MAX_EXPERTS} experts at most, not {{experts}}"
}


def _top_k_routing(
    logits: Tensor, top_k: int, renormalize: bool, chosen: Tensor, shares: Tensor
) -> None:
    """The `top_k` experts with the highest logits, best first, and their softmax probabilities.

    Among equals the lower index wins, and a NaN counts as highest. With `renormalize`, the shares
    add up to 1.
    """
    wide = logits.float()
    best = wide.nan_to_num(math.inf, math.inf, -math.inf).argsort(
        dim=1, descending=True, stable=True
    )[:, :top_k]
    chosen.copy_(best)
    shares.copy_(
        wide.gather(1, best).softmax(1) if renormalize else wide.softmax(1).gather(1, best)
    )


def _gated_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    """For each row, the sum of its chosen experts' gated MLPs, each times its share.

    `gate_up` has an expert's gate weights, and then its up weights. The result of each product
    may be rounded to `dtype`. A row that names an expert that does not exist is NaN.
    """

    def project(rows: Tensor, expert: int, is_down: bool) -> Tensor:
        return rows @ (down if is_down else gate_up)[expert].T

    out.copy_(mixed(x, project, len(down), chosen, shares, activation))


def by_expert(
    x: Tensor, chosen: Tensor, shares: Tensor, mlp: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """With gradients. `mlp` is given an expert's tokens together, and its number."""
    order = chosen.flatten().argsort(stable=True)
    groups = x[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
    results = [mlp(tokens, expert) for expert, tokens in enumerate(groups) if len(tokens)]
    weighted: Tensor = torch.cat(results) * shares.flatten()[order, None]
    return weighted[order.argsort()].view(*chosen.shape, -1).sum(1).to(x.dtype)


def mixed(
    x: Tensor,
    project: Callable[[Tensor, int, bool], Tensor],
    experts: int,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
) -> Tensor:
    """`project` takes rows, an expert, and whether to use its down projection."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        if 0 <= expert < experts:
            gate, up = project(x[rows], expert, False).float().chunk(2, 1)
            result = project((activated(gate, activation) * up).to(x.dtype), expert, True)
            total.index_add_(0, rows, result.float() * shares[rows, places, None])
        else:
            total[rows] = math.nan
    return total


TOP_K_ROUTING = Op(
    "top_k_routing",
    _top_k_routing,
    {
        "logits": Input("*rows, experts"),
        "top_k": Scalar(int),
        "renormalize": Scalar(bool),
        "chosen": Output("*rows, top_k", torch.int32),
        "shares": Output("*rows, top_k", torch.float32),
    },
    requires={
        "1 <= top_k <= experts": "top_k must be from 1 to {experts}, not {top_k}",
        **FEW_ENOUGH,
    },
    cases="ds_models.ops.cases.serving:TOP_K_ROUTING",
)
GATED_EXPERTS = Op(
    "gated_experts",
    _gated_experts,
    {
        "x": Input("*rows, hidden_size"),
        "gate_up": Input("experts, 2 * inner_size, hidden_size", contiguous=True),
        "down": Input("experts, hidden_size, inner_size", contiguous=True),
        "chosen": Input("*rows, top_k", torch.int32),
        "shares": Input("*rows, top_k", torch.float32),
        "activation": Scalar(str, default="silu"),
        "out": Output("*rows, hidden_size"),
    },
    requires={
        **KNOWN_ACTIVATION,
        **FEW_ENOUGH,
    },
    cases="ds_models.ops.cases.serving:GATED_EXPERTS",
)
