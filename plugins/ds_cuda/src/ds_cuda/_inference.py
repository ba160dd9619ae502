"""The Triton inference kernels. `linear` is left to torch, which has cuBLAS."""

from __future__ import annotations

from torch import Tensor

from ds_cuda._kernels import attention, rowwise
from ds_cuda._launch import DTYPE_CODES, on_device, power_of_two, stored

BLOCK = 1024
ATTEND_WARPS = 8
_CACHE_BLOCK = 4096  # elements of the keys that `attend` reads at a time


def norm_shape(width: int) -> tuple[int, int]:
    """The block that holds a row, and the warps that keep it in registers."""
    block = power_of_two(width)
    return block, max(1, min(16, block // 256))


def attend_shape(width: int) -> tuple[int, int]:
    """How many keys to take at a time, and their padded width."""
    padded = max(16, power_of_two(width))
    return max(1, _CACHE_BLOCK // padded), padded


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    _norm(x, bias, None, weight, bias, eps, out)


def add_layer_norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    _norm(x, x_bias, residual, weight, bias, eps, out)


def bias_gelu(x: Tensor, bias: Tensor) -> None:
    _add_bias(x, bias, None)


def bias_residual(x: Tensor, bias: Tensor, residual: Tensor) -> None:
    _add_bias(x, bias, residual)


def split_qkv(
    qkv: Tensor,
    bias: Tensor,
    interleaved: bool,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: int,
) -> None:
    batch, heads, tokens, width = query.shape
    with on_device(qkv.device):
        attention.split_qkv[batch * tokens, -(-heads * width // BLOCK)](
            *map(stored, (qkv, bias, query, keys, values)),
            *(heads, tokens, width, keys.shape[2], start),
            DTYPE=DTYPE_CODES[qkv.dtype],
            INTERLEAVED=interleaved,
            BLOCK=BLOCK,
        )


def masked_softmax(scores: Tensor, scale: float, slopes: Tensor, positions: Tensor) -> None:
    batch, heads, queries, length = scores.shape
    with on_device(scores.device):
        attention.masked_softmax[(batch * heads * queries,)](
            *(stored(scores), slopes, positions, heads, queries, length, scale),
            DTYPE=DTYPE_CODES[scores.dtype],
            BLOCK=BLOCK,
        )


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    slopes: Tensor,
    positions: Tensor,
    out: Tensor,
) -> None:
    batch, heads, capacity, width = keys.shape
    at_a_time, padded = attend_shape(width)
    with on_device(query.device):
        attention.attend[(batch * heads,)](
            *(stored(query), stored(keys), stored(values), slopes, positions, stored(out)),
            *(heads, width, capacity, positions.shape[1], scale),
            DTYPE=DTYPE_CODES[query.dtype],
            KEYS=at_a_time,
            WIDTH=padded,
            num_warps=ATTEND_WARPS,
        )


def _norm(
    x: Tensor,
    x_bias: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    out: Tensor,
) -> None:
    rows, width = x.shape
    block, warps = norm_shape(width)
    with on_device(x.device):
        rowwise.layer_norm[(rows,)](
            *map(stored, (x, x_bias, x if residual is None else residual, weight, bias, out)),
            *(width, eps),
            DTYPE=DTYPE_CODES[out.dtype],
            X_DTYPE=DTYPE_CODES[x.dtype],
            ADD=residual is not None,
            BLOCK=block,
            num_warps=warps,
        )


def _add_bias(x: Tensor, bias: Tensor, residual: Tensor | None) -> None:
    rows, width = x.shape
    with on_device(x.device):
        rowwise.add_bias[rows, -(-width // BLOCK)](
            *map(stored, (x, bias, x if residual is None else residual)),
            width,
            DTYPE=DTYPE_CODES[x.dtype],
            GELU=residual is None,
            BLOCK=BLOCK,
        )
