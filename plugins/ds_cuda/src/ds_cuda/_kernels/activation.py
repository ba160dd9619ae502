"""The activation of a gated MLP, and the sigmoid of other gates."""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import load_biased, narrow, widen


@triton.jit
def share_of(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both activations are x times 1 / (1 + e^power)."""
    if ACTIVATION == "silu":
        power = -x
    else:  # (1 + tanh(u)) / 2 is 1 / (1 + e^-2u)
        power = -1.5957691216057308 * x * (1 + 0.044715 * x * x)
    return tl.where(power > 80, 0.0, 1 / (1 + tl.exp(tl.minimum(power, 80.0))))


@triton.jit
def slope_of_power(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return -1.0 if ACTIVATION == "silu" else -1.5957691216057308 * (1 + 3 * 0.044715 * x * x)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return x * share_of(x, ACTIVATION)


@triton.jit
def gated_activation(
    gate: tl.tensor,
    up: tl.tensor,
    gate_bias: tl.tensor | None,
    up_bias: tl.tensor | None,
    out: tl.tensor,
    inner_size: tl.tensor,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, inside = tl.program_id(0).to(tl.int64) * inner_size, column < inner_size
    result = activated(load_biased(gate + start, gate_bias, column, inside, DTYPE), ACTIVATION)
    result *= load_biased(up + start, up_bias, column, inside, DTYPE)
    tl.store(out + start + column, narrow(result, DTYPE), inside)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    size: tl.tensor,
    DTYPE: tl.constexpr,
    BY_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = row * size + column, column < size
    stored = tl.load(gate + row) if BY_ROW else tl.load(gate + at, inside, 0)
    result = widen(tl.load(x + at, inside, 0), DTYPE) * share_of(widen(stored, DTYPE), "silu")
    tl.store(x + at, narrow(result, DTYPE), inside)
