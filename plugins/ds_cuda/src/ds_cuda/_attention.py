"""Launches the kernels that write to the cache and attend over it.

Nothing here depends on the value of `past`, so a captured graph serves later tokens too.
"""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from ds_cuda._kernels import cache
from ds_cuda._kernels.grouped_attention import attend_tiles, merge_splits
from ds_cuda._launch import (
    DTYPE_CODES,
    on_device,
    power_of_two,
    stored,
    stored_or_none,
    uses_matrix_units,
)

MERGE_TILE = {"SPLITS": 64, "COLUMNS": 64}
_ROTATION_BLOCK = 1024  # elements of a token's query that one program takes
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_KEYS_PER_SPLIT = 256  # with fewer, a split would save less than the merge costs
_MAX_COLUMNS = 256  # a longer head is shared among programs, which each compute the scores


def rotation_tile(head_dim: int) -> dict[str, int]:
    columns = max(16, power_of_two(head_dim))
    return {"HEADS": max(1, _ROTATION_BLOCK // columns), "COLUMNS": columns}


def attention_tile(rows: int, head_dim: int, matrix_units: bool) -> dict[str, int]:
    """Sizes that fit the registers, and 64 KiB of shared memory on Turing and AMD."""
    columns = min(max(16, power_of_two(head_dim)), _MAX_COLUMNS)
    if not matrix_units or head_dim > columns:
        tile = {"ROWS": 16, "KEYS": 32, "DEPTH": 32, "num_warps": 8, "num_stages": 1}
    else:
        tile = {"ROWS": 16 if rows <= 16 else 64, "KEYS": 64 if columns <= 64 else 32, "DEPTH": 0}
        tile |= {"num_warps": 4 if columns <= 128 else 8, "num_stages": 2}
    return {**tile, "COLUMNS": columns}


def rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor,
    dropped: int,
    rotary_dim: int,
    rotation: Tensor | None,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    offset: float,
    parts: int,
    out: Tensor,
) -> None:
    (batch, tokens, heads, head_dim), (_, kv_heads, capacity, _) = out.shape, keys.shape
    tile = rotation_tile(head_dim)
    with on_device(out.device):
        cache.rotate_and_cache[batch * tokens, triton.cdiv(max(heads, kv_heads), tile["HEADS"])](
            *map(stored_or_none, (query, key, value, keys, values, past, rotation)),
            *map(stored_or_none, (query_bias, key_bias, value_bias, query_weight, key_weight, out)),
            *(tokens, heads, kv_heads, head_dim, rotary_dim, capacity, dropped, eps, offset),
            DTYPE=DTYPE_CODES[out.dtype],
            PARTS=parts,
            **tile,
        )


def grouped_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    past: Tensor,
    scale: float,
    dropped: int,
    window: int,
    slopes: Tensor | None,
    out: Tensor,
) -> None:
    (batch, tokens, heads, head_dim), (_, kv_heads, capacity, _) = out.shape, keys.shape
    group, rows, window = (
        heads // kv_heads,
        batch * tokens * heads,
        min(window or capacity, capacity),
    )
    tile = attention_tile(tokens * group, head_dim, uses_matrix_units(out))
    programs = batch * kv_heads * triton.cdiv(tokens * group, tile["ROWS"])
    splits = _splits(programs, window)
    partials = tops = totals = None
    if splits > 1:
        partials = out.new_empty((rows, splits, head_dim), dtype=torch.float32)
        tops, totals = partials.new_empty((rows, splits)), partials.new_empty((rows, splits))
    with on_device(out.device):
        attend_tiles[programs, splits, triton.cdiv(head_dim, tile["COLUMNS"])](
            *map(stored_or_none, (query, keys, values, positions, past, slopes, out)),
            *(partials, tops, totals, tokens, kv_heads, group, head_dim),
            *(capacity, positions.shape[1], dropped, window, scale),
            DTYPE=DTYPE_CODES[out.dtype],
            **tile,
        )
        if splits > 1:
            merge_splits[rows, triton.cdiv(head_dim, MERGE_TILE["COLUMNS"])](
                *(partials, tops, totals, stored(out), splits, head_dim),
                DTYPE=DTYPE_CODES[out.dtype],
                **MERGE_TILE,
            )


def _splits(programs: int, most_keys: int) -> int:
    """How many programs share a tile's keys, so that a small batch still fills the GPU."""
    useful = min(_ENOUGH_PROGRAMS // programs, -(-most_keys // _KEYS_PER_SPLIT))
    return max(1, min(useful, MERGE_TILE["SPLITS"]))
