"""Launches the products with int8 and int4 weights. The shape of the codes tells them apart."""

from __future__ import annotations

import torch
from torch import Tensor
from triton import cdiv

from ds_cuda._experts import FEW_ROWS, add_up, sort_pairs
from ds_cuda._kernels.quantized import (
    multiply_blocks,
    multiply_panels,
    multiply_transposed,
    rotate_groups,
)
from ds_cuda._launch import Given, by_name, launch, uses_matrix_units

GROUPS = 16  # that a program rotates, or multiplies with a panel, at a time


def block_tile(matrix_units: bool) -> dict[str, int]:
    return {"ROWS": 64, "COLUMNS": 64} if matrix_units else {"ROWS": 16, "COLUMNS": 32}


@by_name("linear[int8]")
def linear(a: Given) -> None:
    a.chosen = a.order = a.owners = None
    _multiply(a, a.x, None, a.codes, a.scales, a.out)


@by_name("add_linear[int8]")
def add_linear(a: Given) -> None:
    a.order = a.owners = None
    _rotate(a, a.x, None)
    for suffix in ("", "2", "3"):
        codes, scales, out = (getattr(a, name + suffix) for name in ("codes", "scales", "out"))
        if out is not None and out.numel():
            _multiply_rotated(a, codes, scales, out, adds=True)


@by_name("linear_backward[int8]")
def linear_backward(a: Given) -> None:
    a.in_features, a.out_features, tile = a.inputs, a.outputs, _tile(a.grad)
    grid = cdiv(a.rows, tile["ROWS"]), cdiv(a.inputs, tile["COLUMNS"])
    launch(multiply_transposed, grid, a, SUM_DTYPE=a.grad_x.dtype, BITS=a.codes.shape[-3], **tile)


@by_name("gated_experts[int8]")
def gated_experts(a: Given) -> None:
    sort_pairs(a, _tile(a.x)["ROWS"])
    gate_up, results = (a.x.new_empty(a.pairs, n) for n in (2 * a.inner_size, a.hidden_size))
    _multiply(a, a.x, None, a.gate_up_codes, a.gate_up_scales, gate_up)
    _multiply(a, gate_up, a.activation, a.down_codes, a.down_scales, results)
    add_up(a, results)


def _tile(x: Tensor) -> dict[str, int]:
    return block_tile(uses_matrix_units(x.new_empty(0, dtype=torch.float16)))


def _multiply(
    a: Given, x: Tensor, activation: str | None, codes: Tensor, scales: Tensor, out: Tensor
) -> None:
    _rotate(a, x, activation)
    _multiply_rotated(a, codes, scales, out, adds=False)


def _rotate(a: Given, x: Tensor, activation: str | None) -> None:
    """Leaves each group in fp16, and what it has been divided by."""
    a.in_features = x.shape[1] // (2 if activation else 1)
    a.groups = cdiv(a.in_features, 32)
    a.factors = x.new_empty((len(x), a.groups), dtype=torch.float32)
    a.rotated = x.new_empty((len(x), a.groups, 32), dtype=torch.float16)
    a.total_groups = a.factors.numel()
    grid = (cdiv(a.total_groups, GROUPS),)
    launch(rotate_groups, grid, a, x=x, ACTIVATION=activation, GROUPS=GROUPS)


def _multiply_rotated(a: Given, codes: Tensor, scales: Tensor, out: Tensor, adds: bool) -> None:
    """For experts, `out` has a row for each element of `chosen`."""
    a.pairs, a.out_features = out.shape
    a.fan_out = a.pairs // len(a.rotated)
    given = {"scales": scales, "out": out, "BITS": codes.shape[-3], "experts": len(codes)}
    if a.rows <= FEW_ROWS and not adds:
        words = codes.view(torch.int32)
        launch(
            multiply_panels, (a.pairs * scales.shape[-3],), a, **given, words=words, GROUPS=GROUPS
        )
    else:
        tile = _tile(out)
        tiles = cdiv(a.pairs, tile["ROWS"]) if a.order is None else a.tiles
        grid = tiles, cdiv(a.out_features, tile["COLUMNS"])
        launch(multiply_blocks, grid, a, **given, codes=codes, **tile, ADDS=adds)
