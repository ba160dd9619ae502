"""RMSNorm, with the addition to the residual that comes before it."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import load_biased, narrow, widen


@triton.jit
def inverse_rms(x: tl.tensor, size: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Along the last axis, which holds zeros after its first `size` elements."""
    return 1 / tl.sqrt_rn(tl.sum(x * x, axis=-1, keep_dims=True) / size + eps)


@triton.jit
def add_rms_norm(
    residual: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor | None,
    x_bias: tl.tensor | None,
    x_weight: tl.tensor | None,
    out: tl.tensor,
    hidden_size: tl.tensor,
    eps: tl.tensor,
    x_eps: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program keeps its whole row in registers."""
    column = tl.arange(0, BLOCK)
    start, inside = tl.program_id(0).to(tl.int64) * hidden_size, column < hidden_size
    row = tl.load(residual + start + column, inside, 0)
    if x is not None:
        change = load_biased(x + start, x_bias, column, inside, DTYPE)
        if x_weight is not None:
            change *= inverse_rms(change, hidden_size, x_eps)
            change *= widen(tl.load(x_weight + column, inside, 0), DTYPE) + offset
        row += change
        tl.store(residual + start + column, row, inside)
    row *= inverse_rms(row, hidden_size, eps)
    row *= widen(tl.load(weight + column, inside, 0), DTYPE) + offset
    tl.store(out + start + column, narrow(row, DTYPE), inside)
