"""Layer norm, GELU and residual kernels."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import narrow, widen


@triton.jit
def layer_norm(
    x: tl.tensor,
    x_bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    X_DTYPE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program keeps its whole row in registers."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    row = widen(tl.load(x + at, inside, 0), X_DTYPE)
    if ADD:
        row += widen(tl.load(x_bias + column, inside, 0), DTYPE)
        row += tl.load(residual + at, inside, 0)
        tl.store(residual + at, row, inside)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    unit = centred / tl.sqrt_rn(tl.sum(centred * centred) / width + eps)
    scaled = unit * widen(tl.load(weight + column, inside, 0), DTYPE)
    tl.store(
        out + at, narrow(scaled + widen(tl.load(bias + column, inside, 0), DTYPE), DTYPE), inside
    )


@triton.jit
def add_bias(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Then either GELU in place, or an addition to the residual."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    total = widen(tl.load(x + at, inside, 0), DTYPE) + widen(
        tl.load(bias + column, inside, 0), DTYPE
    )
    if GELU:  # (1 + tanh(u)) / 2 is 1 / (1 + e^-2u)
        power = -1.5957691216057308 * total * (1 + 0.044715 * total * total)
        result = tl.where(power > 80, 0.0, total / (1 + tl.exp(tl.minimum(power, 80.0))))
        tl.store(x + at, narrow(result, DTYPE), inside)
    else:
        tl.store(residual + at, total + tl.load(residual + at, inside, 0), inside)
