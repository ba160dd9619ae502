"""Launches the kernels of a mixture of experts.

Nothing here depends on the values in `chosen`, so a captured graph serves later tokens too.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from ds_cuda._inference import BLOCK, norm_shape
from ds_cuda._kernels import routing
from ds_cuda._kernels.experts import add_shares, multiply_tiles, multiply_vectors
from ds_cuda._launch import DTYPE_CODES, on_device, stored, uses_matrix_units

VECTOR_TILE = {"COLUMNS": 8, "DEPTH": 512}
FEW_ROWS = 4  # so few tokens seldom share an expert, and sorting them would save little reading

# From the input, the weights and the activation, to one row for each pair of token and expert.
_Product = Callable[[Tensor, Tensor, str | None], Tensor]


def product_tile(matrix_units: bool) -> dict[str, int]:
    """Sizes that fit the registers, and 64 KiB of shared memory on Turing and AMD."""
    if matrix_units:
        return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64, "BAND": 8, "num_stages": 3}
    return {"ROWS": 32, "COLUMNS": 64, "DEPTH": 16, "BAND": 8, "num_stages": 2}


def top_k_routing(
    logits: Tensor, top_k: int, renormalize: bool, chosen: Tensor, shares: Tensor
) -> None:
    rows, experts = logits.shape
    block, warps = norm_shape(experts)
    with on_device(logits.device):
        routing.top_k_routing[(rows,)](
            *(stored(logits), chosen, shares, experts, top_k),
            DTYPE=DTYPE_CODES[logits.dtype],
            RENORMALIZE=renormalize,
            BLOCK=block,
            num_warps=warps,
        )


def gated_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    with on_device(x.device):
        if len(x) <= FEW_ROWS:
            multiply = _by_vectors(chosen)
        else:
            multiply = _by_tiles(chosen, len(down), product_tile(uses_matrix_units(x)))
        results = multiply(multiply(x, gate_up, activation), down, None)
        add_up(results, chosen, shares, len(down), out)


def add_up(results: Tensor, chosen: Tensor, shares: Tensor, experts: int, out: Tensor) -> None:
    (rows, top_k), hidden_size = chosen.shape, out.shape[1]
    add_shares[rows, triton.cdiv(hidden_size, BLOCK)](
        *(stored(results), chosen, shares, stored(out), experts, top_k, hidden_size),
        DTYPE=DTYPE_CODES[out.dtype],
        BLOCK=BLOCK,
    )


def sorted_pairs(chosen: Tensor, experts: int, rows: int) -> tuple[Tensor, Tensor]:
    """Tiles of up to `rows` pairs, and the expert of each tile."""
    order = chosen.new_empty((chosen.numel() // rows + experts, rows), dtype=torch.int32)
    owners = order.new_empty(len(order))
    routing.sort_pairs[(experts,)](
        chosen, order, owners, chosen.numel(), experts, ROWS=rows, BLOCK=BLOCK
    )
    return order, owners


def _by_vectors(chosen: Tensor) -> _Product:
    pairs = chosen.numel()

    def multiply(x: Tensor, weights: Tensor, activation: str | None) -> Tensor:
        out = _empty_product(pairs, weights, activation)
        multiply_vectors[(pairs * triton.cdiv(out.shape[1], VECTOR_TILE["COLUMNS"]),)](
            *(stored(x), stored(weights), chosen, stored(out)),
            *(len(weights), pairs // len(x), x.shape[1], out.shape[1]),
            DTYPE=DTYPE_CODES[x.dtype],
            ACTIVATION=activation,
            **VECTOR_TILE,
        )
        return out

    return multiply


def _by_tiles(chosen: Tensor, experts: int, tile: dict[str, int]) -> _Product:
    """Sorts the pairs once, for both products."""
    order, owners = sorted_pairs(chosen, experts, tile["ROWS"])
    pairs, tiles = chosen.numel(), len(owners)

    def multiply(x: Tensor, weights: Tensor, activation: str | None) -> Tensor:
        out = _empty_product(pairs, weights, activation)
        bands, blocks = triton.cdiv(tiles, tile["BAND"]), triton.cdiv(out.shape[1], tile["COLUMNS"])
        multiply_tiles[(bands * tile["BAND"] * blocks,)](
            *(stored(x), stored(weights), order, owners, stored(out)),
            *(tiles, pairs // len(x), x.shape[1], out.shape[1]),
            DTYPE=DTYPE_CODES[x.dtype],
            ACTIVATION=activation,
            **tile,
        )
        return out

    return multiply


def _empty_product(pairs: int, weights: Tensor, activation: str | None) -> Tensor:
    return weights.new_empty((pairs, weights.shape[1] // (2 if activation else 1)))
