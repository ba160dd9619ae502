"""Layer norm and GELU kernels."""

import triton
import triton.language as tl

from ds_cuda._kernels.activation import activated
from ds_cuda._kernels.floats import load_biased, narrow, widen


@triton.jit
def layer_norm(
    x: tl.tensor,
    x_bias: tl.tensor | None,
    residual: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    hidden_size: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    X_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program keeps its whole row in registers."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * hidden_size + column, column < hidden_size
    row = widen(tl.load(x + at, inside, 0), X_DTYPE)
    if residual is not None:
        row += widen(tl.load(x_bias + column, inside, 0), DTYPE)
        row += tl.load(residual + at, inside, 0)
        tl.store(residual + at, row, inside)
    centred = tl.where(inside, row - tl.sum(row) / hidden_size, 0.0)
    unit = centred / tl.sqrt_rn(tl.sum(centred * centred) / hidden_size + eps)
    scaled = unit * widen(tl.load(weight + column, inside, 0), DTYPE)
    tl.store(
        out + at, narrow(scaled + widen(tl.load(bias + column, inside, 0), DTYPE), DTYPE), inside
    )


@triton.jit
def bias_gelu(
    x: tl.tensor, bias: tl.tensor, hidden_size: tl.tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, inside = x + tl.program_id(0).to(tl.int64) * hidden_size, column < hidden_size
    result = activated(load_biased(row, bias, column, inside, DTYPE), "gelu_tanh")
    tl.store(row + column, narrow(result, DTYPE), inside)
