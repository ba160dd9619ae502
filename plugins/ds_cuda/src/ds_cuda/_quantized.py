"""Launches the products with int8 and int4 weights. The shape of the codes tells them apart."""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from ds_cuda._experts import FEW_ROWS, add_up, sorted_pairs
from ds_cuda._kernels.quantized import multiply_blocks, multiply_panels, rotate_groups
from ds_cuda._launch import DTYPE_CODES, on_device, stored, uses_matrix_units

GROUPS = 16  # that a program rotates, or multiplies with a panel, at a time


def block_tile(matrix_units: bool) -> dict[str, int]:
    return {"ROWS": 64, "COLUMNS": 64} if matrix_units else {"ROWS": 16, "COLUMNS": 32}


def linear(x: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    with on_device(x.device):
        _multiply(_rotated(x, None), codes, scales, out)


def gated_experts(
    x: Tensor,
    gate_up_codes: Tensor,
    gate_up_scales: Tensor,
    down_codes: Tensor,
    down_scales: Tensor,
    inner_size: int,
    chosen: Tensor,
    shares: Tensor,
    activation: str,
    out: Tensor,
) -> None:
    pairs, experts = chosen.numel(), len(down_codes)
    with on_device(x.device):
        rotated, tiles = _rotated(x, None), None
        if len(x) > FEW_ROWS:
            tiles = sorted_pairs(chosen, experts, block_tile(uses_matrix_units(rotated[0]))["ROWS"])
        gate_up, results = x.new_empty(pairs, 2 * inner_size), x.new_empty(pairs, x.shape[1])
        _multiply(rotated, gate_up_codes, gate_up_scales, gate_up, chosen, tiles)
        _multiply(_rotated(gate_up, activation), down_codes, down_scales, results, chosen, tiles)
        add_up(results, chosen, shares, experts, out)


def _rotated(x: Tensor, activation: str | None) -> tuple[Tensor, Tensor]:
    """Each group in fp16, and what it has been divided by."""
    inputs = x.shape[1] // (2 if activation else 1)
    factors = x.new_empty((len(x), triton.cdiv(inputs, 32)), dtype=torch.float32)
    rotated = x.new_empty((*factors.shape, 32), dtype=torch.float16)
    rotate_groups[(triton.cdiv(factors.numel(), GROUPS),)](
        *(stored(x), rotated, factors, factors.numel(), inputs),
        DTYPE=DTYPE_CODES[x.dtype],
        ACTIVATION=activation,
        GROUPS=GROUPS,
    )
    return rotated, factors


def _multiply(
    x: tuple[Tensor, Tensor],
    codes: Tensor,
    scales: Tensor,
    out: Tensor,
    chosen: Tensor | None = None,
    tiles: tuple[Tensor, Tensor] | None = None,
) -> None:
    """For experts, `out` has a row for each element of `chosen`."""
    (pairs, outputs), (rows, groups) = out.shape, x[1].shape
    sizes = pairs // rows, groups, outputs
    kinds = {"DTYPE": DTYPE_CODES[out.dtype], "BITS": codes.shape[-3]}
    if tiles is None and (chosen is not None or rows <= FEW_ROWS):
        multiply_panels[(pairs * scales.shape[-3],)](
            *(*x, codes.view(torch.int32), scales, chosen, stored(out), len(codes), *sizes),
            **kinds,
            GROUPS=GROUPS,
        )
        return
    tile = block_tile(uses_matrix_units(x[0]))
    count = triton.cdiv(pairs, tile["ROWS"]) if tiles is None else len(tiles[1])
    multiply_blocks[count, triton.cdiv(outputs, tile["COLUMNS"])](
        *(*x, codes, scales, *(tiles or (None, None)), stored(out), pairs, *sizes), **kinds, **tile
    )
