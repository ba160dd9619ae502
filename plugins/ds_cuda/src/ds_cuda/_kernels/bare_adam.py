import triton
import triton.language as tl

from ds_cuda._kernels.floats import BF16, narrow, widen


@triton.jit
def bare_adam(
    param: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    copy: tl.tensor | None,
    count: tl.tensor,
    grad_factor: tl.tensor,
    l2: tl.tensor,
    keep: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    step_size: tl.tensor,
    unbias2: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    STATE_DTYPE: tl.constexpr,
    UNDO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    weight = widen(tl.load(param + at, inside, 0), DTYPE)
    first = widen(tl.load(exp_avg + at, inside, 0), STATE_DTYPE)
    second = widen(tl.load(exp_avg_sq + at, inside, 0), STATE_DTYPE)
    if UNDO:
        weight = (weight + first * step_size / (tl.sqrt_rn(second) * unbias2 + eps)) / keep
    slope = widen(tl.load(grad + at, inside, 0), DTYPE) * grad_factor
    if l2 != 0:
        slope += weight * l2
    if UNDO:
        first = (first - slope * rest1) / tl.where(beta1 != 0, beta1, 1.0)
        second = (second - slope * rest2 * slope) / tl.where(beta2 != 0, beta2, 1.0)
        second = tl.where(second < 0, 0.0, second)
    else:
        first = first * beta1 + slope * rest1
        second = second * beta2 + slope * rest2 * slope
        weight = weight * keep - first * step_size / (tl.sqrt_rn(second) * unbias2 + eps)
    tl.store(exp_avg + at, narrow(first, STATE_DTYPE), inside)
    tl.store(exp_avg_sq + at, narrow(second, STATE_DTYPE), inside)
    tl.store(param + at, narrow(weight, DTYPE), inside)
    if copy is not None:
        tl.store(copy + at, narrow(weight, BF16), inside)
