"""Loading and storing the three float types.

bf16 is handled as uint16 with integer arithmetic. That is exact, and unlike Triton's own bf16 it
is also right in the interpreter, so the tests there run what the GPU runs.
"""

import triton
import triton.language as tl

F32 = tl.constexpr(0)
BF16 = tl.constexpr(1)
F16 = tl.constexpr(2)


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    if DTYPE == F32:
        result = address.to(tl.pointer_type(tl.float32))
    elif DTYPE == BF16:
        result = address.to(tl.pointer_type(tl.uint16))
    else:
        result = address.to(tl.pointer_type(tl.float16))
    if ALIGNED:
        result = tl.multiple_of(result, 16)  # the promise that allows 128-bit accesses
    return result


@triton.jit
def widen(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == BF16:
        result = (stored.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = stored.to(tl.float32)
    return result


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest, with ties to even."""
    if DTYPE == BF16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = tl.where(value != value, 0x7FC0, nearest).to(tl.uint16)
    elif DTYPE == F16:
        result = value.to(tl.float16)
    else:
        result = value
    return result


@triton.jit
def load_biased(
    x: tl.tensor, bias: tl.tensor | None, at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """In fp32, with zeros outside."""
    result = widen(tl.load(x + at, inside, 0), DTYPE)
    if bias is not None:
        result += widen(tl.load(bias + at, inside, 0), DTYPE)
    return result
