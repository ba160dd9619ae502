"""Operands for `tl.dot`. The 16-bit types stay narrow, which is what matrix units take.

The interpreter cannot multiply bf16, so there alone it is widened. The products are the same,
since the product of two bf16 values is exact in fp32.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import BF16, narrow, widen

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_operand(address: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE != BF16:
        result = tl.load(address, inside, 0)
    elif _INTERPRETED:
        result = widen(tl.load(address, inside, 0), DTYPE)
    else:  # a cast of the values would keep them from going straight to shared memory
        result = tl.load(address.to(tl.pointer_type(tl.bfloat16)), inside, 0.0)
    return result


@triton.jit
def as_operand(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE != BF16:
        result = narrow(value, DTYPE)
    elif _INTERPRETED:
        result = widen(narrow(value, DTYPE), DTYPE)
    else:
        result = value.to(tl.bfloat16)
    return result
