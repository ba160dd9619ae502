"""Launches the kernels that write to the cache and attend over it, or over packed sequences.

Nothing here depends on the values in a tensor, so a captured graph serves later steps too.
"""

from __future__ import annotations

from typing import Any

import torch
from triton import cdiv

from ds_cuda._kernels import cache, varlen_attention
from ds_cuda._kernels.paged_attention import attend_tiles, merge_splits
from ds_cuda._launch import Given, by_name, launch, power_of_two, uses_matrix_units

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


def packed_tile(head_dim: int, matrix_units: bool, sums: int) -> dict[str, int]:
    """For a kernel that keeps this many sums for each element of its tile."""
    columns = min(max(16, power_of_two(head_dim)), _MAX_COLUMNS)
    if not matrix_units or head_dim > columns:
        tile = {"ROWS": 16, "KEYS": 32, "DEPTH": 32, "num_warps": 8, "num_stages": 1}
        return {**tile, "COLUMNS": min(columns, 128)}
    tile = {"ROWS": 64, "num_warps": 4} if columns * sums <= 128 else {"ROWS": 32, "num_warps": 8}
    keys = 32 if columns * sums <= 128 else 16
    return {**tile, "KEYS": keys, "COLUMNS": columns, "DEPTH": 0, "num_stages": 2}


@by_name("varlen_attention_forward")
def varlen_attention_forward(a: Given) -> None:
    _over_packed(varlen_attention.attend_packed, a, a.heads, sums=1)


@by_name("varlen_attention_backward")
def varlen_attention_backward(a: Given) -> None:
    a.alongs = torch.empty_like(a.log_sums)
    _over_packed(varlen_attention.differentiate_queries, a, a.heads, sums=1)
    _over_packed(varlen_attention.differentiate_keys, a, a.kv_heads, sums=2)


def _over_packed(kernel: Any, a: Given, heads: int, sums: int) -> None:
    tile = packed_tile(a.head_dim, uses_matrix_units(a.out), sums)
    grid = cdiv(a.tokens, tile["ROWS"]), a.batch * heads, cdiv(a.head_dim, tile["COLUMNS"])
    launch(kernel, grid, a, **tile)


@by_name("rotate_and_store")
def rotate_and_store(a: Given) -> None:
    tile = rotation_tile(a.head_dim)
    grid = a.tokens, cdiv(max(a.heads, a.kv_heads), tile["HEADS"])
    launch(cache.rotate_and_store, grid, a, **tile)


@by_name("paged_attention")
def paged_attention(a: Given) -> None:
    capacity, a.group = a.table_width * a.block_size, a.heads // a.kv_heads
    a.window = min(a.window or capacity, capacity)
    each = cdiv(a.tokens, a.sequences) * a.group
    tile = attention_tile(each, a.head_dim, uses_matrix_units(a.out))
    programs = (a.tokens * a.group // tile["ROWS"] + a.sequences) * a.kv_heads
    rows, a.splits = a.tokens * a.heads, _splits(programs, a.window)
    a.partials = a.tops = a.totals = None
    if a.splits > 1:
        a.partials = a.out.new_empty((rows, a.splits, a.head_dim), dtype=torch.float32)
        a.tops, a.totals = (a.partials.new_empty((rows, a.splits)) for _ in range(2))
    launch(attend_tiles, (programs, a.splits, cdiv(a.head_dim, tile["COLUMNS"])), a, **tile)
    if a.splits > 1:
        launch(merge_splits, (rows, cdiv(a.head_dim, MERGE_TILE["COLUMNS"])), a, **MERGE_TILE)


def _splits(programs: int, most_keys: int) -> int:
    """How many programs share a tile's keys, so that a small batch still fills the GPU."""
    useful = min(_ENOUGH_PROGRAMS // programs, -(-most_keys // _KEYS_PER_SPLIT))
    return max(1, min(useful, MERGE_TILE["SPLITS"]))
