"""Launches the kernels of a mixture of experts.

Nothing here depends on the values in `chosen`, so a captured graph serves later tokens too.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton import cdiv

from ds_cuda._kernels import routing
from ds_cuda._kernels.experts import add_shares, multiply_tiles, multiply_vectors
from ds_cuda._launch import BLOCK, Given, by_name, launch, uses_matrix_units, whole_rows

VECTOR_TILE = {"COLUMNS": 8, "DEPTH": 512}
FEW_ROWS = 4  # so few tokens seldom share an expert, and sorting them would save little reading


def product_tile(matrix_units: bool) -> dict[str, int]:
    """Sizes that fit the registers, and 64 KiB of shared memory on Turing and AMD."""
    if matrix_units:
        return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64, "BAND": 8, "num_stages": 3}
    return {"ROWS": 32, "COLUMNS": 64, "DEPTH": 16, "BAND": 8, "num_stages": 2}


@by_name("top_k_routing")
def top_k_routing(a: Given) -> None:
    launch(routing.top_k_routing, (a.rows,), a, **whole_rows(a.experts))


@by_name("gated_experts")
def gated_experts(a: Given) -> None:
    tile = product_tile(uses_matrix_units(a.x))
    sort_pairs(a, tile["ROWS"])
    activated = _product(a, a.x, a.gate_up, a.activation, tile)
    add_up(a, _product(a, activated, a.down, None, tile))


def sort_pairs(a: Given, rows: int) -> None:
    """Sets `order` to tiles of up to `rows` pairs of token and expert, and each tile's `owners`."""
    a.pairs, a.order, a.owners = a.chosen.numel(), None, None
    if a.rows > FEW_ROWS:
        a.tiles = a.pairs // rows + a.experts
        a.order = a.chosen.new_empty((a.tiles, rows), dtype=torch.int32)
        a.owners = a.order.new_empty(a.tiles)
        launch(routing.sort_pairs, (a.experts,), a, ROWS=rows, BLOCK=BLOCK)


def add_up(a: Given, results: Tensor) -> None:
    launch(add_shares, (a.rows, cdiv(a.hidden_size, BLOCK)), a, results=results, BLOCK=BLOCK)


def _product(
    a: Given, x: Tensor, weights: Tensor, activation: str | None, tile: dict[str, int]
) -> Tensor:
    """With one row for each pair."""
    outputs = weights.shape[1] // (2 if activation else 1)
    out = x.new_empty((a.pairs, outputs))
    given = {"x": x, "weights": weights, "out": out, "ACTIVATION": activation}
    sizes = {"fan_out": a.pairs // len(x), "in_features": x.shape[1], "out_features": outputs}
    if a.order is None:
        kernel, tile, programs = multiply_vectors, VECTOR_TILE, a.pairs
    else:
        kernel, programs = multiply_tiles, cdiv(a.tiles, tile["BAND"]) * tile["BAND"]
    launch(kernel, (programs * cdiv(outputs, tile["COLUMNS"]),), a, **given, **sizes, **tile)
    return out
