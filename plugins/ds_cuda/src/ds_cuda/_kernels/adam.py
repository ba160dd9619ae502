"""Adam over an `AddressTable`. Each program finds its tensor, and takes one block of it.

A whole block of aligned tensors goes through unmasked 128-bit accesses; any other, masked ones.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.floats import F32, narrow, pointer, widen

# The table's rows
PARAMS = tl.constexpr(0)
MASTERS = tl.constexpr(1)
FIRSTS = tl.constexpr(2)
SECONDS = tl.constexpr(3)
PEAKS = tl.constexpr(4)
STEPS = tl.constexpr(5)
SIZES = tl.constexpr(6)
UPDATE_BLOCKS = tl.constexpr(7)
NORM_BLOCKS = tl.constexpr(8)


@triton.jit
def locate(table: tl.tensor, count: tl.tensor, ROW: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's tensor, its first element in it, and how many elements are left from there."""
    block = tl.program_id(0)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + ROW * count + middle) <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start = (block - tl.load(table + ROW * count + low)) * BLOCK
    return low, start, tl.load(table + SIZES * count + low) - start


@triton.jit
def read(
    address: tl.tensor, at: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    places = pointer(address, DTYPE, WHOLE) + at
    return widen(tl.load(places) if WHOLE else tl.load(places, mask, 0), DTYPE)


@triton.jit
def write(
    address: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    DTYPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    tl.store(pointer(address, DTYPE, WHOLE) + at, narrow(value, DTYPE), None if WHOLE else mask)


@triton.jit
def block_squares(
    grad: tl.tensor, at: tl.tensor, mask: tl.tensor, GRAD: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    values = read(grad, at, mask, GRAD, WHOLE)
    total = tl.sum(values * values).to(tl.float64)
    if total > 3e38:  # finite values can overflow a float's square, but not a double's
        wide = values.to(tl.float64)
        total = tl.sum(wide * wide)
    return total


@triton.jit(do_not_specialize=["count"])
def sum_squares(
    table: tl.tensor,
    grads: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor, start, left = locate(table, count, NORM_BLOCKS, BLOCK)
    grad, lanes = tl.load(grads + tensor), tl.arange(0, BLOCK)
    if (left >= BLOCK) & ((grad & 15) == 0):
        total = block_squares(grad, start + lanes, lanes < left, GRAD, True)
    else:
        total = block_squares(grad, start + lanes, lanes < left, GRAD, False)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def judge_norm(
    squares: tl.tensor, scale: tl.tensor, norm: tl.tensor, factor: tl.tensor, max_norm: tl.tensor
) -> None:
    unscale = 1.0 if scale is None else 1 / tl.load(scale).to(tl.float64)
    length = tl.sqrt(tl.load(squares)) * unscale
    clip = tl.minimum(max_norm / (length + 1e-6), 1.0)
    tl.store(norm, length)
    tl.store(factor, (clip * unscale + (length - length)).to(tl.float32))  # NaN unless finite


@triton.jit(do_not_specialize=["count"])
def count_step(
    table: tl.tensor,
    coefficients: tl.tensor,
    count: tl.tensor,
    grad_factor: tl.tensor,
    lr_tensor: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Adds one to each tensor's step, and works out what depends on the step and on lr."""
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tensor < count
    if grad_factor is not None:
        factor = tl.load(grad_factor)
        mask = tensor < tl.where(factor == factor, count, 0)
    counter = pointer(tl.load(table + STEPS * count + tensor, mask, 0), F32, False)
    step = tl.load(counter, mask, 0) + 1
    tl.store(counter, step, mask)
    rate = tl.zeros([BLOCK], tl.float64) + (lr if lr_tensor is None else tl.load(lr_tensor))
    step_size = rate / (1 - tl.exp(step.to(tl.float64) * log_beta1))
    unbias2 = 1 / tl.sqrt(1 - tl.exp(step.to(tl.float64) * log_beta2))
    tl.store(coefficients + tensor, step_size.to(tl.float32), mask)
    tl.store(coefficients + count + tensor, unbias2.to(tl.float32), mask)
    tl.store(coefficients + 2 * count + tensor, (1 - rate * decay).to(tl.float32), mask)


@triton.jit
def update_block(
    addresses: tl.tuple,
    scalars: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    AMSGRAD: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    params, grads, masters, firsts, seconds, peaks = addresses
    factor, l2, beta1, rest1, beta2, rest2, eps, step_size, unbias2, keep = scalars
    weight = read(params, at, mask, PARAM, WHOLE)
    grad = read(grads, at, mask, GRAD, WHOLE) * factor
    first = read(firsts, at, mask, F32, WHOLE)
    second = read(seconds, at, mask, F32, WHOLE)
    if PARAM != F32:
        # A master that no longer rounds to its parameter is stale: the user wrote the latter.
        master = read(masters, at, mask, F32, WHOLE)
        weight = tl.where(widen(narrow(master, PARAM), PARAM) == weight, master, weight)
    grad = tl.where(l2 != 0, grad + weight * l2, grad)
    first = first * beta1 + grad * rest1
    second = second * beta2 + grad * rest2 * grad
    spread = second
    if AMSGRAD:
        peak = read(peaks, at, mask, F32, WHOLE)
        spread = tl.where((peak > second) | (peak != peak), peak, second)
        write(peaks, at, mask, spread, F32, WHOLE)
    weight = weight * keep - tl.div_rn(first * step_size, tl.sqrt_rn(spread) * unbias2 + eps)
    write(firsts, at, mask, first, F32, WHOLE)
    write(seconds, at, mask, second, F32, WHOLE)
    if PARAM != F32:
        write(masters, at, mask, weight, F32, WHOLE)
    write(params, at, mask, weight, PARAM, WHOLE)


@triton.jit(do_not_specialize=["count"])
def update(
    table: tl.tensor,
    grad_table: tl.tensor,
    coefficients: tl.tensor,
    count: tl.tensor,
    grad_factor: tl.tensor,
    sign: tl.tensor,
    l2: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    eps: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    AMSGRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    factor = sign
    if grad_factor is not None:
        factor = tl.load(grad_factor) * sign
    tensor, start, left = locate(table, count, UPDATE_BLOCKS, BLOCK)
    params, grads = tl.load(table + PARAMS * count + tensor), tl.load(grad_table + tensor)
    masters = tl.load(table + MASTERS * count + tensor)
    firsts = tl.load(table + FIRSTS * count + tensor)
    seconds = tl.load(table + SECONDS * count + tensor)
    peaks = tl.load(table + PEAKS * count + tensor)
    step_size, unbias2 = tl.load(coefficients + tensor), tl.load(coefficients + count + tensor)
    keep = tl.load(coefficients + 2 * count + tensor)
    addresses = params, grads, masters, firsts, seconds, peaks
    scalars = factor, l2, beta1, rest1, beta2, rest2, eps, step_size, unbias2, keep
    aligned = ((params | grads | masters | firsts | seconds | peaks) & 15) == 0
    lanes = tl.arange(0, BLOCK)
    if factor == factor:
        if (left >= BLOCK) & aligned:
            update_block(
                addresses, scalars, start + lanes, lanes < left, PARAM, GRAD, AMSGRAD, True
            )
        else:
            update_block(
                addresses, scalars, start + lanes, lanes < left, PARAM, GRAD, AMSGRAD, False
            )
