"""AdamW on 8-bit state, in the format that docs/lean-adamw.md describes.

It works over an `AddressTable`, as `adam.update` does. A block has a row for each group.
"""

import triton
import triton.language as tl

from ds_cuda._kernels.adam import PARAMS, STEPS, UPDATE_BLOCKS, locate, read, write
from ds_cuda._kernels.floats import F32, pointer

# The table's rows that differ from Adam's
REMAINDERS = tl.constexpr(1)
FIRST_CODES = tl.constexpr(2)
SECOND_CODES = tl.constexpr(3)
SCALES = tl.constexpr(4)

GROUP = tl.constexpr(32)
INFINITY = tl.constexpr(0x7F800000)
ROUNDS_TO_INFINITY = tl.constexpr(0x7F7F8000)
SMALLEST_SQUARE = tl.constexpr(2 << 23)  # the bits of 2^-125
LOWEST_EXPONENT = tl.constexpr(127 - 40)


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def places_of(
    address: tl.tensor, at: tl.tensor, TYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    start = address.to(tl.pointer_type(TYPE))
    if WHOLE:
        start = tl.multiple_of(start, 16)
    return start + at


@triton.jit
def read_codes(places: tl.tensor, mask: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    return (tl.load(places) if WHOLE else tl.load(places, mask, 0)).to(tl.int32)


@triton.jit
def noise(step: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """What is added before rounding down, for each place in a group."""
    counts = (step + 1000003 * tl.arange(0, GROUP)[None, :]).to(tl.uint32)
    return (counts * STRIDE >> (32 - BITS)).to(tl.int32)


@triton.jit
def encode_moments(first: tl.tensor, second: tl.tensor, step: tl.tensor) -> tl.tuple:
    """The codes of both moments, and each group's scale."""
    bits = tl.minimum(bits_of(second) & 0x7FFFFFFF, INFINITY)
    is_kept = bits >= SMALLEST_SQUARE
    highest = tl.max(tl.where(is_kept, bits, 0), 1, keep_dims=True)
    lowest = tl.min(tl.where(is_kept, bits, highest), 1, keep_dims=True)
    shift = lowest * 0 + 16
    for finer in tl.static_range(16, 23):
        shift += (((highest + ((1 << finer) - 1)) >> finer) - (lowest >> finer) > 254).to(tl.int32)
    steps = (bits + (noise(step, 0x9E3779B9, 23) >> (23 - shift))) >> shift
    second_code = tl.where(is_kept, steps - (lowest >> shift) + 1, 0)

    ratios = first * float_of((190 - (steps << shift >> 24)) << 23)
    ratios = tl.where(is_kept & (bits < INFINITY), ratios, 0.0)
    largest = tl.max(bits_of(ratios) & 0x7FFFFFFF, 1, keep_dims=True)
    # The sum carries into the exponent just where a code would pass 127.
    exponent = tl.maximum(((largest + 0x1FFFF) >> 23) - 6, LOWEST_EXPONENT)
    fixed = (ratios * float_of((270 - exponent) << 23)).to(tl.int32)  # 16 bits of fraction
    first_code = (fixed + noise(step, 0x6A09E667, 16)) >> 16
    return first_code, second_code, (lowest >> shift << shift) | (shift << 8) | exponent


@triton.jit
def step_block(
    addresses: tl.tuple,
    scalars: tl.tuple,
    start: tl.tensor,
    left: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    params, grads, remainders, first_codes, second_codes, scales = addresses
    factor, beta1, rest1, beta2, rest2, eps, step_size, unbias2, keep, step = scalars
    groups = tl.arange(0, BLOCK // GROUP)[:, None]
    lanes = groups * GROUP + tl.arange(0, GROUP)[None, :]
    at, mask, has_group = start + lanes, lanes < left, groups * GROUP < left
    scale_places = places_of(scales, start // GROUP + groups, tl.int32, False)
    first_places = places_of(first_codes, at, tl.int8, WHOLE)
    second_places = places_of(second_codes, at, tl.uint8, WHOLE)

    word, code = tl.load(scale_places, has_group, 0), read_codes(second_places, mask, WHOLE)
    bits = tl.where(code != 0, (word >> 16 << 16) + ((code - 1) << (word >> 8 & 0xFF)), 0)
    first = read_codes(first_places, mask, WHOLE).to(tl.float32) * float_of((word & 0xFF) << 23)
    first *= float_of(((bits >> 24) + 64) << 23)
    weight = read(params, at, mask, PARAM, WHOLE)
    if PARAM != F32:
        remainder_places = places_of(remainders, at, tl.int8, WHOLE)
        joined = bits_of(weight) + (read_codes(remainder_places, mask, WHOLE) << 8)
        # A zero or an infinity that the user has written takes no remainder.
        weight = tl.where((joined & 0x7FFFFFFF) < ROUNDS_TO_INFINITY, float_of(joined), weight)

    grad = read(grads, at, mask, GRAD, WHOLE) * factor
    first = first * beta1 + grad * rest1
    second = float_of(bits) * beta2 + grad * rest2 * grad
    weight = weight * keep - tl.div_rn(first * step_size, tl.sqrt_rn(second) * unbias2 + eps)

    first_code, second_code, word = encode_moments(first, second, step)
    tl.store(first_places, first_code.to(tl.int8), None if WHOLE else mask)
    tl.store(second_places, second_code.to(tl.uint8), None if WHOLE else mask)
    tl.store(scale_places, word, has_group)
    if PARAM != F32:
        # Only a NaN can have bits that would carry into the sign.
        bits = tl.where(weight == weight, bits_of(weight), 0x7FC00000) + noise(step, 0xBB67AE85, 8)
        tl.store(remainder_places, (bits >> 8).to(tl.int8), None if WHOLE else mask)
        halves = ((bits + 0x8000) >> 16).to(tl.uint16)
        tl.store(pointer(params, PARAM, WHOLE) + at, halves, None if WHOLE else mask)
    else:
        write(params, at, mask, weight, F32, WHOLE)


@triton.jit(do_not_specialize=["count"])
def lean_update(
    table: tl.tensor,
    grad_table: tl.tensor,
    coefficients: tl.tensor,
    count: tl.tensor,
    grad_factor: tl.tensor,
    sign: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    eps: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    factor = sign
    if grad_factor is not None:
        factor = tl.load(grad_factor) * sign
    tensor, start, left = locate(table, count, UPDATE_BLOCKS, BLOCK)
    params, grads = tl.load(table + PARAMS * count + tensor), tl.load(grad_table + tensor)
    remainders = tl.load(table + REMAINDERS * count + tensor)
    first_codes = tl.load(table + FIRST_CODES * count + tensor)
    second_codes = tl.load(table + SECOND_CODES * count + tensor)
    scales = tl.load(table + SCALES * count + tensor)
    step = tl.load(pointer(tl.load(table + STEPS * count + tensor), F32, False)).to(tl.int32)
    step_size, unbias2 = tl.load(coefficients + tensor), tl.load(coefficients + count + tensor)
    keep = tl.load(coefficients + 2 * count + tensor)
    addresses = params, grads, remainders, first_codes, second_codes, scales
    scalars = factor, beta1, rest1, beta2, rest2, eps, step_size, unbias2, keep, step
    aligned = ((params | grads | remainders | first_codes | second_codes) & 15) == 0
    if factor == factor:
        if (left >= BLOCK) & aligned:
            step_block(addresses, scalars, start, left, PARAM, GRAD, BLOCK, True)
        else:
            step_block(addresses, scalars, start, left, PARAM, GRAD, BLOCK, False)
