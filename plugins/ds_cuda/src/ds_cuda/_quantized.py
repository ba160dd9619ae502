"""Launches the products with int8 and int4 weights. The shape of the codes tells them apart."""

from __future__ import annotations

import torch
from torch import Tensor
from triton import cdiv

from ds_cuda._experts import FEW_ROWS, add_up, sort_pairs
from ds_cuda._kernels.quantized import multiply_blocks, multiply_panels, rotate_groups
from ds_cuda._launch import Given, by_name, launch, uses_matrix_units

GROUPS = 16  # that a program rotates, or multiplies with a panel, at a time


def block_tile(matrix_units: bool) -> dict[str, int]:
    return {"ROWS": 64, "COLUMNS": 64} if matrix_units else {"ROWS": 16, "COLUMNS": 32}


@by_name("linear[int8]")
def linear(a: Given) -> None:
    a.chosen = a.order = a.owners = None
    _multiply(a, a.x, None, a.codes, a.scales, a.out)


@by_name("gated_experts[int8]")
def gated_experts(a: Given) -> None:
    sort_pairs(a, _tile(a)["ROWS"])
    gate_up, results = (a.x.new_empty(a.pairs, n) for n in (2 * a.inner_size, a.hidden_size))
    _multiply(a, a.x, None, a.gate_up_codes, a.gate_up_scales, gate_up)
    _multiply(a, gate_up, a.activation, a.down_codes, a.down_scales, results)
    add_up(a, results)


def _tile(a: Given) -> dict[str, int]:
    return block_tile(uses_matrix_units(a.x.new_empty(0, dtype=torch.float16)))


def _multiply(
    a: Given, x: Tensor, activation: str | None, codes: Tensor, scales: Tensor, out: Tensor
) -> None:
    """For experts, `out` has a row for each element of `chosen`."""
    a.pairs, a.out_features = out.shape
    a.in_features, a.fan_out = x.shape[1] // (2 if activation else 1), a.pairs // len(x)
    # Each group in fp16, and what it has been divided by
    a.groups = cdiv(a.in_features, 32)
    a.factors = x.new_empty((len(x), a.groups), dtype=torch.float32)
    a.rotated = x.new_empty((len(x), a.groups, 32), dtype=torch.float16)
    a.total_groups = a.factors.numel()
    grid: tuple[int, ...] = (cdiv(a.total_groups, GROUPS),)
    launch(rotate_groups, grid, a, x=x, ACTIVATION=activation, GROUPS=GROUPS)
    given = {"scales": scales, "out": out, "BITS": codes.shape[-3], "experts": len(codes)}
    if a.rows <= FEW_ROWS:
        grid, words = (a.pairs * scales.shape[-3],), codes.view(torch.int32)
        launch(multiply_panels, grid, a, **given, words=words, GROUPS=GROUPS)
    else:
        tile = _tile(a)
        tiles = cdiv(a.pairs, tile["ROWS"]) if a.order is None else a.tiles
        grid = tiles, cdiv(a.out_features, tile["COLUMNS"])
        launch(multiply_blocks, grid, a, **given, codes=codes, **tile)
