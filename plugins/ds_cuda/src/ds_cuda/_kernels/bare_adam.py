import triton
import triton.language as tl

from ds_cuda._kernels.floats import BF16, narrow, widen


@triton.jit
def bare_adam(
    params: tl.tensor,
    grads: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    copy: tl.tensor,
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
    STATE: tl.constexpr,
    COPY: tl.constexpr,
    UNDO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    weight = widen(tl.load(params + at, inside, 0), DTYPE)
    first = widen(tl.load(firsts + at, inside, 0), STATE)
    second = widen(tl.load(seconds + at, inside, 0), STATE)
    if UNDO:
        weight = (weight + first * step_size / (tl.sqrt_rn(second) * unbias2 + eps)) / keep
    grad = widen(tl.load(grads + at, inside, 0), DTYPE) * grad_factor
    if l2 != 0:
        grad += weight * l2
    if UNDO:
        first = (first - grad * rest1) / tl.where(beta1 != 0, beta1, 1.0)
        second = (second - grad * rest2 * grad) / tl.where(beta2 != 0, beta2, 1.0)
        second = tl.where(second < 0, 0.0, second)
    else:
        first = first * beta1 + grad * rest1
        second = second * beta2 + grad * rest2 * grad
        weight = weight * keep - first * step_size / (tl.sqrt_rn(second) * unbias2 + eps)
    tl.store(firsts + at, narrow(first, STATE), inside)
    tl.store(seconds + at, narrow(second, STATE), inside)
    tl.store(params + at, narrow(weight, DTYPE), inside)
    if COPY:
        tl.store(copy + at, narrow(weight, BF16), inside)
